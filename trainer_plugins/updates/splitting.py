"""Whether to split an update that runs beside the next pass, judged by how long the last step's parts took."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from trainer_plugins.gradients.arrivals import Arrivals

# Note [Splitting the update]
# Clipping needs every gradient, so only the next forward pass can hide an update, and that pass may be too short. But
# it needs only the new weights. With fp32 gradients and bf16 weights, Adam moves these bytes for a parameter:
#
#                  reads: gradient, master, moments    writes: weight    master, moments
#   whole update                  16                            2              12           = 30
#   weights                       16                            2                           = 18, in the forward pass
#   write-back                    16                                           12           = 28, in the backward pass
#
# The write-back computes the same numbers again, from the same inputs. One of those is the gradient, which the backward
# pass is about to replace. So it takes the blocks in the order in which their gradients last came, and a new gradient
# waits for its own block alone (`HostSums.keep_for`). It runs aside of the worker's queue, where it neither holds up
# the sums and norms nor stands still while a download is watched. All other code that touches gradients or state calls
# `worker.finish`, which waits for it. Code that touches a weight need not: the write-back uses only the master.

_UNTIMED_UPDATES = 1  # the first compiles its loops, and takes a fault for each page of the state
# Both are multiples of the time that writing the state takes, which is about the same in an update and in a write-back.
_LONG_FORWARD = 1.5  # a pass that waited for the update has its last layers and the loss still to run
_LONG_BACKWARD = 1.15  # a pass that waited for the write-back lasts as long as that, and must not seem to have room


class Splitting:
    """It splits if the forward pass was too short for an update, and the backward pass had room for a write-back.

    Until an update has been timed, it splits if one backward pass served several micro-batches, as such a pass is long.
    """

    def __init__(self, *, accumulates: bool) -> None:
        self._accumulates = accumulates
        self._updates, self._began, self._seconds = 0, 0.0, 0.0

    def begin_update(self, arrivals: Arrivals) -> bool:
        """Whether to split the update of the gradients that have arrived."""
        began, self._began = self._began, perf_counter()
        self._updates += 1
        if self._updates <= _UNTIMED_UPDATES + 1:
            return self._accumulates and arrivals.is_one_pass
        times = arrivals.times
        return bool(times) and gains(forward=times[0] - began, backward=times[-1] - times[0], writing=self._seconds)

    @contextmanager
    def writing_state(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self._seconds = perf_counter() - start


def gains(*, forward: float, backward: float, writing: float) -> bool:
    """From the seconds of a step that may or may not have been split. Those of the passes include their waits."""
    return forward < _LONG_FORWARD * writing and backward > _LONG_BACKWARD * writing
