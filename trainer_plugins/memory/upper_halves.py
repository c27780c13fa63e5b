"""The upper halves of compact master weights, where the bfloat16 weights themselves serve as those."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory import host_memory, scratch
from trainer_plugins.memory.columns import Column, Separate
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.planning.layout import Span

# Note [A weight that is half of its master]
# Under stock, a weight and its master are two tensors. An edit to one leaves the other alone, and the parameter's next
# update overwrites the weight from the master. Here they share memory, which is right only while they agree.
# 1. Before other code changes either of them, the master's upper half is *set aside* in a copy.
# 2. While it is, passes use the weight, and whoever reads or writes the master uses the copy.
# 3. Right before the parameter's next update, the copy goes back over the weight, and is dropped.

_PIECE = 1 << 20  # elements that are compared at a time


class UpperHalves(Separate):
    def __init__(self, weights: Column, directory: str | None) -> None:
        """`weights` have a host tensor each. With a `directory`, what is set aside goes there."""
        assert weights.tensors is not None
        self._weights, self._directory = weights.tensors, directory
        self._aside: dict[int, Tensor] = {}
        self.dtype, self.on_host = weights.dtype, True

    @property
    def tensors(self) -> list[Tensor]:  # type: ignore[override]
        found = list(self._weights)
        for param, upper in self._aside.items():
            found[param] = upper
        return found

    def watcher(self, param: int) -> Callable[[], AbstractContextManager[None]]:
        """`editing`, for the keeper of a weight, which outlasts the state and must not keep it alive."""
        reference = weakref.ref(self)
        return lambda: halves.editing(param) if (halves := reference()) else nullcontext()

    @contextmanager
    def editing(self, param: int) -> Iterator[None]:
        """Inside, other code's values may be written to the parameter's weight. No update of it is under way."""
        self._set_aside(param)
        yield
        if _are_equal(self._aside[param], self._weights[param]):
            del self._aside[param]

    @contextmanager
    def replacing(self, segment: Span, master: Tensor) -> Iterator[None]:
        """Inside, the codes of a segment's new `master` are written, its upper half included."""
        before = devices.host_zeros(segment.length, self.dtype)
        _bits(before)[:] = _bits(self.view(segment))
        yield
        if segment.param in self._aside:
            return
        # The codes round a tie away from zero, and a stock checkpoint's weight has it rounded to even.
        changed = _bits(self.view(segment)) != _bits(before)
        if (changed & (_bits(tensors.converted(master, self.dtype)) != _bits(before))).any():
            weight = self.view(segment)
            self._set_aside(segment.param)
            _bits(weight)[:] = _bits(before)

    def restore(self, active: np.ndarray) -> None:
        """The parameters of the mask are about to be updated."""
        for param in [param for param in self._aside if active[param]]:
            _bits(self._weights[param])[:] = _bits(self._aside.pop(param))

    def _set_aside(self, param: int) -> None:
        if param not in self._aside:
            weight = self._weights[param]
            lengths = [tensors.count(weight)]
            if self._directory:
                (copy,) = scratch.buffers(self._directory, lengths, self.dtype)
            else:
                (copy,) = host_memory.zeros(lengths, self.dtype, Copied.NEVER)
            _bits(copy)[:] = _bits(weight)
            self._aside[param] = copy


def _bits(values: Tensor) -> np.ndarray:
    return tensors.as_array(values).view(np.uint16)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    ours, theirs = _bits(first), _bits(second)
    return all(np.array_equal(ours[n : n + _PIECE], theirs[n : n + _PIECE]) for n in range(0, len(ours), _PIECE))
