"""Gradients that come down during the backward pass and add up in host memory.

The thread that launches kernels only starts the copies. A worker waits for each, adds it, and after a gradient's last
one takes its norm, so that the step finds that done.
"""

from collections import Counter, deque
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import cached_property, partial

import numpy as np

from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes
from trainer_plugins.gradients.arrivals import Arrivals
from trainer_plugins.gradients.packing import Packer
from trainer_plugins.gradients.sums import Sums
from trainer_plugins.kernels import add_loop, norm_loop
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.in_flight import InFlight
from trainer_plugins.memory.link import Link, Transfer
from trainer_plugins.planning.depths import landing_elements
from trainer_plugins.planning.layout import Layout, Span

_WIDEST = 8  # bytes of an element


class HostSums(Sums):
    """Clearing writes nothing: a step's first gradient replaces the old one, and `finish` zeroes what got none."""

    def __init__(
        self, layout: Layout, dtype: str, gradient_dtype: str, link: Link, *, whole: bool, measures: bool
    ) -> None:
        """Values come in either of the two types. With `measures`, the step takes the norms of these very sums."""
        self.column = Blocks(host_memory.zeros(layout.lengths(whole=whole), dtype, Copied.EACH_STEP), whole=whole)
        self._layout, self._link, self._measures = layout, link, measures and link.remote
        self._capacity = min(layout.capacity, layout.largest_block)
        landing = landing_elements(layout.largest_block, layout.capacity, layout.size)
        self._landings = _Landings(landing * dtypes.itemsize(gradient_dtype), link)
        self._arrivals = Arrivals()
        self._readers: dict[int, Future[None]] = {}  # by block
        self._known: set[Span] = set()
        self._current: set[Span] = set()
        self._additions: Counter[Span] = Counter()
        self._usual_additions: Counter[Span] = Counter()  # those of the last step
        self._packer, self._leaving = Packer(layout, self._send), InFlight()
        self._latest: Future[None] | None = None
        self._squares = np.full(len(layout.rows.length) if self._measures else 0, np.nan)

    def add(self, span: Span, values: Tensor) -> None:
        if not self._link.remote:
            _add(self.column.view(span), tensors.flat(values), first=self._begin([span]))
        elif self.column.whole:
            self._packer.add(span, values)
        else:
            self._send([span], values)

    def add_rows(self, span: Span, numbers: np.ndarray, values: Tensor) -> None:
        """`span` is a matrix, and `values` are the rows of it with these distinct `numbers`."""
        first, landing = (
            self._begin([span]),
            devices.host_zeros(tensors.count(values), tensors.dtype_name(values.dtype)),
        )
        transfer = self._link.download([(landing, values)], self._link.mark())
        target = tensors.as_array(self.column.view(span)).reshape(-1, values.shape[1])
        self._latest = self._link.worker.submit(partial(_add_rows, transfer, target, numbers, landing, first))
        if first:
            self._arrivals.note_first(span, self._latest)
        self._measure(span, span)
        self._leaving.add(tensors.count(values), partial(_let_go, [transfer], values))

    def keep_for(self, readers: dict[int, Future[None]]) -> None:
        """No gradient enters a block before its future is done. A job that `worker.finish` awaits resolves them."""
        self._readers = dict(readers)

    def take_arrivals(self) -> Arrivals:
        """Those since the last call."""
        arrivals, self._arrivals = self._arrivals, Arrivals()
        return arrivals

    def burst(self) -> AbstractContextManager[None]:
        return self._leaving.burst()

    def include(self, spans: list[Span]) -> None:
        self._known.update(spans)
        self._current.update(spans)

    def finish(self) -> None:
        self._packer.flush()
        self._leaving.finish()
        with self._link.meter.waiting():
            self._link.worker.finish()
        for span in self._known - self._current:
            tensors.as_array(self.column.view(span)).fill(0)
        self._current = set(self._known)

    def clear(self) -> None:
        self._packer.clear()
        self._leaving.finish()
        if self._latest:
            self._latest.result()
        self._current.clear()
        self._arrivals = Arrivals()
        self._usual_additions, self._additions = self._additions or self._usual_additions, Counter()
        self.forget_squares()

    def multiply(self, factor: float) -> None:
        self.finish()
        self.forget_squares()
        for values in map(tensors.as_array, self.column.buffers):
            wide = np.promote_types(values.dtype, np.float32)
            np.multiply(values, factor, values, dtype=wide, casting="unsafe")

    def squares(self) -> np.ndarray | None:
        return self._squares if self._measures else None

    def forget_squares(self) -> None:
        self._squares[:] = np.nan

    def _send(self, spans: list[Span], values: Tensor) -> None:
        """`values` run from the first of these neighbours to the last."""
        if len(spans) > 1 and 0 < len(self._current.intersection(spans)) < len(spans):  # some replace, and others add
            for span in spans:
                self._send([span], tensors.view(values, span.start - spans[0].start, span.length))
            return
        first, last = self._begin(spans), spans[-1]
        whole = spans[0].part(0, last.start + last.length - spans[0].start)
        with devices.stage("send gradient"):
            parts = [whole] if whole.length <= self._capacity else whole.cut(self._capacity)
            transfers = [self._bring(part, part.start - whole.start, values, first) for part in parts]
        if first and self._latest:
            self._arrivals.note_first(whole, self._latest)
        else:
            self._arrivals.note_repeat(whole)
        self._measure(whole, last)
        self._leaving.add(whole.length, partial(_let_go, transfers, values))

    def _begin(self, spans: list[Span]) -> bool:
        """Whether what comes next is their first gradient."""
        if not self._current:  # the last step's update may still be reading the sums
            self._link.worker.finish_queue()
        if reader := self._readers.get(spans[0].block):  # see Note [Splitting the update]
            with self._link.meter.waiting():
                reader.result()
            del self._readers[spans[0].block]
        first = spans[0] not in self._current
        self.include(spans)
        for span in spans:
            self._additions[span] = self._additions.get(span, 0) + 1
        return first

    def _bring(self, part: Span, skip: int, values: Tensor, first: bool) -> Transfer:
        target, source = self.column.view(part), tensors.view(values, skip, part.length)
        if first and source.dtype == target.dtype:
            transfer = self._link.download([(target, source)], self._link.mark())
            self._latest = self._link.worker.submit(transfer.watch)
        else:
            landing = self._landings.take(part.length, tensors.dtype_name(source.dtype))
            transfer = self._link.download([(landing, source)], self._link.mark())
            self._latest = self._link.worker.submit(partial(_add_when_down, transfer, target, landing, first))
            self._landings.free_after(self._latest)
        return transfer

    def _measure(self, whole: Span, span: Span) -> None:
        if self._measures:
            is_last = self._additions[span] >= self._usual_additions[span] > 0
            self._latest = self._link.worker.submit(partial(self._note_squares, whole, is_last))

    def _note_squares(self, span: Span, is_last: bool) -> None:
        rows = self._layout.rows.within(span)
        self._squares[rows] = np.nan
        if is_last:
            lengths = self._layout.rows.length[rows]
            self._squares[rows] = norm_loop.squared_norms(self._addresses[rows], lengths, self.column.dtype)

    @cached_property
    def _addresses(self) -> np.ndarray:
        return self.column.addresses(self._layout.rows)


class _Landings:
    """A ring of host memory. A part of it is taken for one copy, and is free again when a job has ended."""

    def __init__(self, size: int, link: Link) -> None:
        """`size` and all positions are in bytes."""
        self._size, self._link = size + -size % _WIDEST, link
        self._views: dict[str, Tensor] = {}  # of the whole ring, by type
        self._taken: deque[tuple[int, Future[None]]] = deque()  # by where they start, counted without wrapping
        self._start = self._end = 0

    def take(self, length: int, dtype: str) -> Tensor:
        if dtype not in self._views:
            self._views[dtype] = tensors.from_array(self._ring.view(dtypes.stored(dtype)))
        itemsize = dtypes.itemsize(dtype)
        size, start = length * itemsize, self._end + -self._end % itemsize
        room = -start % self._size
        self._start = start + (room if room < size else 0)
        self._end = self._start + size
        while self._taken and self._taken[0][0] < self._end - self._size:
            with self._link.meter.waiting():
                self._taken.popleft()[1].result()
        return tensors.view(self._views[dtype], self._start % self._size // itemsize, length)

    def free_after(self, job: Future[None]) -> None:
        self._taken.append((self._start, job))

    @cached_property
    def _ring(self) -> np.ndarray:
        return tensors.as_array(host_memory.zeros([self._size], "uint8", Copied.EACH_BUCKET)[0])


def _let_go(transfers: list[Transfer], gradient: Tensor) -> None:
    """The gradient is held until now: the backward pass overwrites a tensor that nobody holds, whatever its views."""
    for transfer in transfers:
        transfer.precede_compute()


def _add_when_down(transfer: Transfer, target: Tensor, landing: Tensor, first: bool) -> None:
    transfer.watch()
    _add(target, landing, first=first)


def _add_rows(transfer: Transfer, target: np.ndarray, numbers: np.ndarray, landing: Tensor, first: bool) -> None:
    if first:
        target.view(np.uint8).fill(0)
    transfer.watch()
    target[numbers] += tensors.as_array(landing).reshape(len(numbers), -1).astype(target.dtype)


def _add(target: Tensor, values: Tensor, *, first: bool) -> None:
    into_dtype, values_dtype = tensors.dtype_name(target.dtype), tensors.dtype_name(values.dtype)
    add_loop.add(target.data_ptr(), into_dtype, values.data_ptr(), values_dtype, values.shape[0], first)
