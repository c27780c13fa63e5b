"""A column holds one value for each element of a layout: the weights, the gradients or one slot of the state."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from trainer_plugins.compat.paddle.tensors import Tensor, dtype_name, on_host, view
from trainer_plugins.foundation import dtypes
from trainer_plugins.planning.layout import Rows, Span


class Column(Protocol):
    dtype: str
    on_host: bool
    tensors: Sequence[Tensor] | None  # by parameter, where each has its own. Otherwise a span may cover several
    is_paged: bool = False  # whether its blocks can give way, which a view keeps them from

    def view(self, span: Span) -> Tensor: ...

    def address(self, span: Span) -> int:
        return self.view(span).data_ptr()

    def addresses(self, rows: Rows) -> np.ndarray:
        """Of each row's first element. The caller must not write to the array."""


class Separate(Column):
    """A tensor for each parameter, as Paddle allocates them."""

    def __init__(self, values: Sequence[Tensor], dtype: str, *, on_host: bool) -> None:
        self.tensors: Sequence[Tensor] = values
        self.dtype, self.on_host = dtype, on_host

    def view(self, span: Span) -> Tensor:
        return view(self.tensors[span.param], span.offset, span.length)

    def addresses(self, rows: Rows) -> np.ndarray:
        first, last = rows.param[[0, -1]]  # rows are in the order of their parameters
        starts = [0 if tensor is None else tensor.data_ptr() for tensor in self.tensors[first : last + 1]]
        return np.array(starts, np.int64)[rows.param - first] + rows.offset * dtypes.itemsize(self.dtype)


class Blocks(Column):
    """A buffer for each block: the `whole` block, or this rank's shares of it."""

    tensors = None

    def __init__(self, buffers: list[Tensor], *, whole: bool = False, width: int = 1) -> None:
        self.buffers, self.whole, self.width = buffers, whole, width
        self.dtype, self.on_host = dtype_name(buffers[0].dtype), on_host(buffers[0])
        self._starts = np.array([buffer.data_ptr() for buffer in buffers], np.int64)
        self._latest: tuple[Rows, np.ndarray] | None = None  # what `addresses` was last asked, and its answer

    def put(self, block: int, buffer: Tensor) -> None:
        self.buffers[block], self._starts[block] = buffer, buffer.data_ptr()
        self._latest = None

    def free(self, block: int | None = None) -> None:
        """Lets go of one buffer, or of all."""
        for index in range(len(self.buffers)) if block is None else [block]:
            self.buffers[index] = None

    def zero(self) -> None:
        for buffer in self.buffers:
            buffer.zero_()

    def view(self, span: Span) -> Tensor:
        start = span.start if self.whole else span.local
        return view(self.buffers[span.block], start * self.width, span.length * self.width)

    def addresses(self, rows: Rows) -> np.ndarray:
        latest = self._latest
        if latest is None or latest[0] is not rows:
            offsets = (rows.start if self.whole else rows.local) * dtypes.itemsize(self.dtype)
            latest = self._latest = rows, self._starts[rows.block] + offsets
        return latest[1]


class Window(Column):
    """A buffer that holds one span of a block while it is worked on."""

    tensors = None

    def __init__(self, buffer: Tensor, span: Span, width: int = 1) -> None:
        self.buffer, self.width, self._origin = buffer, width, span.start
        self.dtype, self.on_host = dtype_name(buffer.dtype), on_host(buffer)

    def view(self, span: Span) -> Tensor:
        return view(self.buffer, (span.start - self._origin) * self.width, span.length * self.width)

    def address(self, span: Span) -> int:
        return self.buffer.data_ptr() + (span.start - self._origin) * self.width * dtypes.itemsize(self.dtype)

    def addresses(self, rows: Rows) -> np.ndarray:
        return self.buffer.data_ptr() + (rows.start - self._origin) * dtypes.itemsize(self.dtype)
