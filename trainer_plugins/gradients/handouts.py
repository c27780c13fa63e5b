"""Which flat gradients other code has been given, and may still hold. See Note [A gradient in other hands]."""

from collections.abc import Sequence

from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import grads
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.gradients import holders
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.planning.layout import Layout


class Handouts:
    """A view only shows in the count of its block's owners, among which `DataParallel` has its own.

    So the count is noted when the block's first gradient is handed out, and any more than that are other code's.
    """

    def __init__(self, params: Sequence[Tensor], layout: Layout, column: Blocks) -> None:
        self._params, self._layout, self._column = params, layout, column
        self.by_block: dict[int, set[int]] = {}
        self._owners: dict[int, int] = {}

    def __contains__(self, index: int) -> bool:
        return index in self.by_block.get(self._layout.places[index].block, ())

    def note(self, index: int) -> None:
        block = self._layout.places[index].block
        if block not in self.by_block:
            self.by_block[block], self._owners[block] = set(), self._other_owners(block)
        self.by_block[block].add(index)

    def forget(self, block: int) -> None:
        del self.by_block[block], self._owners[block]

    def is_viewed(self, block: int) -> bool:
        return self._other_owners(block) > self._owners[block]

    def held(self, block: int) -> list[int]:
        """All that were handed out, if any of them has a view."""
        is_viewed = self.is_viewed(block)
        return [index for index in self.by_block[block] if is_viewed or holders.has_handles(self._params[index])]

    def _other_owners(self, block: int) -> int:
        buffer = self._column.buffers[block]
        found = (grads.of(self._params[index]) for index in self._layout.blocks[block].params)
        own = sum(one is not None and one.is_dense() and one._is_shared_buffer_with(buffer) for one in found)
        return references.owners_of_memory(buffer) - own
