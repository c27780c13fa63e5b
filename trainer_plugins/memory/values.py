"""A column's values as the user's code and checkpoints see them, however they are stored."""

from typing import Protocol

from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import mapped
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Layout, Span


class Values(Protocol):
    dtype: str
    width: int  # values for each element

    def read(self, span: Span) -> Tensor:
        """Of any part of a segment."""

    def write(self, segment: Span, values: Tensor) -> None: ...


class PlainValues(Values):
    def __init__(self, column: Blocks, link: Link) -> None:
        self._column, self._link, self.dtype, self.width = column, link, column.dtype, column.width

    def read(self, span: Span) -> Tensor:
        return self._column.view(span)

    def write(self, segment: Span, values: Tensor) -> None:
        self._link.copy(self._column.view(segment), values)


class WholeValues:
    """Values by parameter, where they are not simply a tensor. An edit waits, in host memory, until `commit`."""

    def __init__(self, values: Values, layout: Layout, link: Link) -> None:
        self._values, self._layout, self._link = values, layout, link
        self.edits: dict[int, Tensor] = {}  # by parameter

    def read(self, param: int, start: int, length: int) -> Tensor:
        """In host memory."""
        if param in self.edits:
            return tensors.view(self.edits[param], start, length)
        return self._read_stored(param, start, length)

    def read_whole(self, param: int) -> Tensor:
        return self.read(param, 0, self._length(param))

    def store(self, param: int, values: Tensor) -> None:
        """Writes this rank's shares of a parameter's whole `values`."""
        width = self._values.width
        for span in self._layout.segments[param]:
            self._values.write(span, tensors.view(values, span.offset * width, span.length * width))

    def has_edits(self) -> bool:
        return bool(self.edits)

    def commit(self) -> None:
        while self.edits:
            self.store(*self.edits.popitem())
            mapped.forget_pages()

    def _length(self, param: int) -> int:
        return self._layout.places[param].length * self._values.width

    def _read_stored(self, param: int, start: int, length: int) -> Tensor:
        return self._gather(param, start, length, wanted=True)

    def _gather(self, param: int, start: int, length: int, *, wanted: bool) -> Tensor | None:
        width = self._values.width
        first, last = start // width, -(-(start + length) // width)
        whole = devices.host_zeros((last - first) * width, self._values.dtype) if wanted else None
        for owner, span in self._layout.owners(param, first, last):
            part = self._part(owner, span)
            if whole is not None:
                self._link.copy(tensors.view(whole, (span.offset - first) * width, span.length * width), part)
            mapped.forget_pages()
        return None if whole is None else tensors.view(whole, start - first * width, length)

    def _part(self, owner: int, span: Span) -> Tensor:
        return self._values.read(span)
