"""A column holds one value for each element of a layout: the weights, the gradients or one slot of the state."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from trainer_plugins import dtypes
from trainer_plugins.buckets import Span, Table
from trainer_plugins.compat import tensors
from trainer_plugins.compat.tensors import Tensor


class Column(Protocol):
    dtype: str
    on_host: bool
    joined: bool  # whether a span may cover several parameters

    def view(self, span: Span) -> Tensor: ...

    def addresses(self, table: Table) -> np.ndarray: ...


class Separate:
    """A tensor for each parameter, as Paddle allocates them."""

    joined = False

    def __init__(self, values: Sequence[Tensor], dtype: str, on_host: bool) -> None:
        self.tensors, self.dtype, self.on_host = values, dtype, on_host

    def view(self, span: Span) -> Tensor:
        return tensors.view(self.tensors[span.param], span.offset, span.length)

    def addresses(self, table: Table) -> np.ndarray:
        first, last = table.param[[0, -1]]  # rows are in the order of their parameters
        starts = [0 if tensor is None else tensor.data_ptr() for tensor in self.tensors[first : last + 1]]
        return np.array(starts, np.int64)[table.param - first] + table.offset * dtypes.itemsize(self.dtype)


class Blocks:
    """A buffer for each block: the `whole` block, or this rank's shares of it."""

    joined = True

    def __init__(self, buffers: list[Tensor], whole: bool = False, width: int = 1) -> None:
        self.buffers, self.whole, self.width = buffers, whole, width
        self.dtype, self.on_host = tensors.dtype_name(buffers[0].dtype), tensors.on_host(buffers[0])
        self._starts = np.array([buffer.data_ptr() for buffer in buffers], np.int64)

    def free(self, block: int | None = None) -> None:
        """Lets go of one buffer, or of all."""
        for index in range(len(self.buffers)) if block is None else [block]:
            self.buffers[index] = None

    def view(self, span: Span) -> Tensor:
        start = span.start if self.whole else span.local
        return tensors.view(self.buffers[span.block], start * self.width, span.length * self.width)

    def addresses(self, table: Table) -> np.ndarray:
        return self._starts[table.block] + (table.start if self.whole else table.local) * dtypes.itemsize(self.dtype)


class Window:
    """A buffer that holds one span of a block while it is worked on."""

    joined = True

    def __init__(self, buffer: Tensor, span: Span, width: int = 1) -> None:
        self.buffer, self.width, self._origin = buffer, width, span.start
        self.dtype, self.on_host = tensors.dtype_name(buffer.dtype), tensors.on_host(buffer)

    def view(self, span: Span) -> Tensor:
        return tensors.view(self.buffer, (span.start - self._origin) * self.width, span.length * self.width)

    def addresses(self, table: Table) -> np.ndarray:
        return self.buffer.data_ptr() + (table.start - self._origin) * dtypes.itemsize(self.dtype)
