"""Buffers in which gradients add up after they have been taken from their parameters."""

from trainer_plugins.buckets import Layout, Span
from trainer_plugins.compat.tensors import Tensor, flat
from trainer_plugins.storage.columns import Blocks
from trainer_plugins.storage.link import Link


class Sums:
    """On the device: the `whole` blocks, or this rank's shares."""

    def __init__(self, layout: Layout, dtype: str, whole: bool, link: Link, on_host: bool = False) -> None:
        lengths = [block.size if whole else block.size // layout.ranks for block in layout.blocks]
        self.column = Blocks([link.zeros(length, dtype, on_host) for length in lengths], whole)

    def add(self, span: Span, values: Tensor) -> None:
        self.column.view(span).add_(flat(values))

    def include(self, span: Span) -> None:
        """After `finish`: other code is about to write there."""

    def finish(self) -> None:
        """Makes `column` hold all that was added since `clear`, and zeros elsewhere."""

    def clear(self) -> None:
        for buffer in self.column.buffers:
            buffer.zero_()
