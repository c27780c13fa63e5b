"""The update of a lane whose weights, gradients and state are all on the host. The next pass follows close behind."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

import numpy as np

from trainer_plugins.gradients.host_sums import HostSums
from trainer_plugins.memory.columns import Column
from trainer_plugins.memory.worker import Worker
from trainer_plugins.planning.compact import EXACT
from trainer_plugins.planning.layout import Rows
from trainer_plugins.planning.specs import MASTER
from trainer_plugins.updates.kernel import HostKernel, SplitKernel
from trainer_plugins.updates.lane import Lane
from trainer_plugins.updates.splitting import Splitting

Loop = Callable[[Rows, np.ndarray, Column, Column, Mapping[str, Column]], None]  # a method of a kernel
Futures = dict[int, Future[None]]


class BackgroundUpdate:
    """It is one pass, or two: see Note [Splitting the update]."""

    def __init__(self, lane: Lane, worker: Worker, sums: HostSums | None, *, accumulates: bool) -> None:
        """`sums` are those of the lane's gradients."""
        self._lane, self._worker, self._sums = lane, worker, sums
        self._splitting = Splitting(accumulates=accumulates)
        # A second pass would read a disk twice, and would lack the old weights where they are the master or half of it.
        store = lane.state.store
        self._can_split = store.resident and lane.traits.state_bits == EXACT and MASTER in store.columns

    def start(self, kernel: HostKernel, active: np.ndarray, awaited: Futures, *, overlaps: bool) -> None:
        """`awaited` is from `Weights.expect_update`."""
        if self._sums and self._can_split:
            arrivals = self._sums.take_arrivals()
            if self._splitting.begin_update(arrivals) and overlaps and isinstance(kernel, SplitKernel):
                touched = [bucket.whole.block for bucket in reversed(self._lane.layout.touched(active))]
                written: Futures = {block: Future() for block in dict.fromkeys([*arrivals.blocks, *touched])}
                weights = self._worker.submit(partial(self._in_order, kernel.write_weights, active, awaited))
                self._worker.submit_aside(partial(self._write_back, kernel.write_state, active, weights, written))
                self._sums.keep_for(written)
                return
        self._worker.submit(partial(self._whole, kernel.apply, active, awaited))

    def _whole(self, loop: Loop, active: np.ndarray, awaited: Futures) -> None:
        with self._splitting.writing_state():
            self._in_order(loop, active, awaited)

    def _in_order(self, loop: Loop, active: np.ndarray, awaited: Futures) -> None:
        lane, store = self._lane, self._lane.state.store
        buckets = lane.layout.touched(active)
        with _resolving(awaited), store.visiting(buckets):  # other ranks update those that are left
            for bucket in buckets:
                loop(bucket.rows, active, lane.gradients.column, lane.weights.column, store.open(bucket))
                store.close(bucket)
                for segment in bucket.segments:
                    if segment.param in awaited and segment is lane.layout.segments[segment.param][-1]:
                        awaited.pop(segment.param).set_result(None)

    def _write_back(self, loop: Loop, active: np.ndarray, weights: Future[None], written: Futures) -> None:
        lane = self._lane
        with _resolving(written), self._splitting.writing_state():
            if weights.exception():  # which the worker raises
                return
            for block, future in written.items():
                for bucket in lane.layout.buckets_of[block]:
                    loop(bucket.rows, active, lane.gradients.column, lane.weights.column, lane.state.store.columns)
                future.set_result(None)


@contextmanager
def _resolving(futures: Futures) -> Iterator[None]:
    """At the end, nobody is left waiting."""
    try:
        yield
    except BaseException as error:
        for future in futures.values():
            if not future.done():
                future.set_exception(error)
        raise
    for future in futures.values():
        if not future.done():
            future.set_result(None)
