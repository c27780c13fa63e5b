"""Takes sharded, coded or paged state from one step to the step that replaces it, a parameter at a time."""

from collections import Counter
from collections.abc import Iterable

from trainer_plugins.access.state_access import Entry, StateAccess
from trainer_plugins.compat.paddle import meshes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.parallel.exchange import Exchange


class Handover:
    """All ranks call each method, in the same order. Until an entry is taken, the optimizer's tables still have it."""

    def __init__(self, state: StateAccess, exchange: Exchange, *, is_private: bool) -> None:
        """State `is_private` if nothing else refers to it. The pages of plain entries then go as they are copied."""
        self._state, self._exchange, self.is_private = state, exchange, is_private
        self._left, self.held = state.hidden(), {} if is_private else state.held()
        self._in_block = Counter(map(_block_of, self._left.values()))
        self._discard = host_memory.Discarder()

    def keys(self) -> set[str]:
        return set(self._left)

    def take(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Those of one parameter that are hidden, whole, in host memory. A block goes with its last parameter."""
        entries = [self._left.pop(key) for key in keys if key in self._left]
        found = {entry.slot.key: self._read(entry) for entry in entries}
        for entry in entries:
            self._state.drop(entry)
            self._in_block[block := _block_of(entry)] -= 1
            if not self._in_block[block]:
                self._free(*block)
        return found

    def finish(self) -> None:
        """The entries that the new step has not taken stay in the tables, as plain tensors."""
        self._state.show_all()
        self._state.forget()
        self._exchange.meet()

    def _read(self, entry: Entry) -> Tensor:
        assert entry.shards
        slot, values = entry.slot, tensors.shaped(entry.shards.read_whole(entry.param), entry.slot.own_shape)
        return values if slot.own_shape == slot.shape else meshes.like(entry.lane.settings.params[entry.param], values)

    def _free(self, column: Blocks, block: int) -> None:
        if column.on_host:
            self._discard(column.buffers[block])
        else:
            column.free(block)


def _block_of(entry: Entry) -> tuple[Blocks, int]:
    return entry.lane.state.store.columns[entry.slot.name], entry.lane.layout.places[entry.param].block
