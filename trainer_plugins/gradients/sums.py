"""Buffers in which gradients add up after they have been taken from their parameters."""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np

from trainer_plugins.compat.paddle import grads
from trainer_plugins.compat.paddle.tensors import Tensor, flat
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.pages import PagedBlocks, Pager
from trainer_plugins.memory.pressure import Cost
from trainer_plugins.planning.layout import Layout, Span


class Sums(Protocol):
    column: Blocks

    def add(self, span: Span, values: Tensor) -> None: ...

    def burst(self) -> AbstractContextManager[None]:
        """Inside, many are added with no kernel between them."""
        return nullcontext()

    def include(self, spans: list[Span]) -> None:
        """After `finish`: other code is about to write there."""
        return

    def finish(self) -> None:
        """Makes `column` hold all that was added since `clear`, and zeros elsewhere."""
        return

    def clear(self) -> None: ...

    def multiply(self, factor: float) -> None: ...

    def squares(self) -> np.ndarray | None:
        """After `finish`: the squared norm of each of the layout's rows, or NaN where it is not known."""
        return None

    def forget_squares(self) -> None:
        return


class DeviceSums(Sums):
    """The `whole` blocks, or this rank's shares."""

    column: Blocks

    def __init__(self, layout: Layout, dtype: str, link: Link, pager: Pager | None, *, whole: bool) -> None:
        lengths = layout.lengths(whole=whole)
        if pager:
            self.column = PagedBlocks(pager, lengths, dtype, Cost.GRADIENTS, whole=whole)
        else:
            self.column = Blocks([link.zeros(length, dtype) for length in lengths], whole=whole)

    def add(self, span: Span, values: Tensor) -> None:
        self.column.view(span).add_(flat(values))

    def clear(self) -> None:
        self.column.zero()

    def multiply(self, factor: float) -> None:
        for buffer in self.column.buffers:
            grads.scaled(buffer, factor)
