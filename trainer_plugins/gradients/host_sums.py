"""Gradients that come down during the backward pass and add up in host memory."""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from trainer_plugins.compat import tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.gradients.sums import Sums
from trainer_plugins.kernels import add_loop
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link, Transfer
from trainer_plugins.planning.depths import GRADIENT_COPIES
from trainer_plugins.planning.layout import Layout, Span


class HostSums(Sums):
    """Clearing writes nothing: a step's first gradient replaces the old one, and `finish` zeroes what got none."""

    def __init__(self, layout: Layout, dtype: str, link: Link, *, whole: bool) -> None:
        self.column = Blocks([link.host_zeros(length, dtype) for length in layout.lengths(whole=whole)], whole=whole)
        self._link, self._capacity = link, min(layout.capacity, layout.largest_block)
        self._known: set[Span] = set()
        self._current: set[Span] = set()
        self._coming: deque[tuple[Transfer, Callable[[], None] | None, Tensor]] = deque()
        self._spare: deque[Tensor] = deque()

    def add(self, span: Span, values: Tensor) -> None:
        first = span not in self._current
        self._known.add(span)
        self._current.add(span)
        for part in span.cut(self._capacity):
            source = tensors.view(values, part.start - span.start, part.length)
            self._bring(self.column.view(part), source, first, values)

    def include(self, span: Span) -> None:
        self._known.add(span)
        self._current.add(span)

    def finish(self) -> None:
        self._wait(0)
        for span in self._known - self._current:
            tensors.as_array(self.column.view(span)).fill(0)
        self._current = set(self._known)

    def clear(self) -> None:
        self._wait(0)
        self._current.clear()

    def multiply(self, factor: float) -> None:
        self.finish()
        for values in map(tensors.as_array, self.column.buffers):
            wide = np.promote_types(values.dtype, np.float32)
            np.multiply(values, factor, values, dtype=wide, casting="unsafe")

    def _bring(self, target: Tensor, source: Tensor, first: bool, whole: Tensor) -> None:
        """Holds `whole` meanwhile: the backward pass overwrites a tensor that nobody holds, whatever views it has."""
        link = self._link
        if not link.remote:
            return _add(target, source, first)
        self._wait(GRADIENT_COPIES - 1)
        landing, then = target, None
        if not first or source.dtype != target.dtype:
            landing = tensors.view(self._next_spare(tensors.dtype_name(source.dtype)), 0, source.shape[0])
            then = partial(_add, target, landing, first)
        self._coming.append((link.download([(landing, source)], link.mark()), then, whole))

    def _next_spare(self, dtype: str) -> Tensor:
        """Buffers take turns, and with fewer copies under way than buffers the oldest is free."""
        self._spare.append(
            self._spare.popleft()
            if len(self._spare) == GRADIENT_COPIES
            else self._link.host_zeros(self._capacity, dtype)
        )
        return self._spare[-1]

    def _wait(self, leaving: int) -> None:
        while len(self._coming) > leaving:
            transfer, then, _ = self._coming.popleft()
            transfer.wait()
            if then:
                then()


def _add(target: Tensor, values: Tensor, first: bool) -> None:
    into_dtype, values_dtype = tensors.dtype_name(target.dtype), tensors.dtype_name(values.dtype)
    add_loop.add(target.data_ptr(), into_dtype, values.data_ptr(), values_dtype, values.shape[0], first)
