"""Keeps the tensors in the optimizer's tables true to the lanes' state, and the state true to what is done to them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import devices, meshes, tensors
from trainer_plugins.compat.paddle.slots import Slot, StateTables
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import absence, interception
from trainer_plugins.hooks.interception import Effect, ValueKeeper
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.optimizer_state import filled
from trainer_plugins.memory.values import WholeValues
from trainer_plugins.planning.specs import MASTER
from trainer_plugins.updates.lane import Lane

T = TypeVar("T")
_OWN_REFERENCES = 3  # to a tensor: its entry's, its table's, and the count's


@dataclass(eq=False)
class Entry:
    lane: Lane
    param: int
    slot: Slot
    tensor: Tensor  # in the tables
    home: Tensor | None  # the same memory, for as long as nothing has replaced it. A sharded slot has none
    shards: WholeValues | None
    checksum: int = 0  # of a sharded slot that is shown


class StateAccess(ValueKeeper):
    """An entry of the tables is a view of the state. Where that is sharded, coded or paged, it is absent until touched.

    Looking for replaced entries takes about as long as a flat step, so it begins only when other code has seen them.
    """

    def __init__(self, tables: StateTables, shards: dict[tuple[Lane, str], WholeValues], link: Link) -> None:
        """`shards` holds each such column, by its lane and its slot's name."""
        self._tables, self._shards, self._link = tables, shards, link
        self._entries: dict[str, Entry] = {}
        self._sharded: dict[int, Entry] = {}  # by the `id` of their tensors
        self._shown: dict[Entry, None] = {}
        self._in_use: list[Entry] = []
        self._is_seen = self._shows_all = False

    def enter(self, lane: Lane, param: int) -> None:
        for slot in lane.state.slots[param]:
            shards = self._shards.get((lane, slot.name))
            home = None if shards else lane.state.view(param, slot)
            self._entries[slot.key] = entry = Entry(lane, param, slot, None, home, shards)
            self._file(entry)

    def forget(self) -> None:
        """Entries that are shown stay in their holders' hands as plain tensors."""
        for entry in self._shown:
            interception.keep_values(entry.tensor, None)
        for entry in self._sharded.values():
            _undress(entry, in_table=False)
        for found in (self._entries, self._sharded, self._shown):
            found.clear()
        self._shows_all = False
        for shards in self._shards.values():
            shards.edits.clear()

    def hidden(self) -> dict[str, Entry]:
        """Those that are absent until they are touched, by key."""
        return {entry.slot.key: entry for entry in self._sharded.values()}

    def held(self) -> dict[str, Tensor]:
        """The large entries that other code has kept, by key."""
        large = [entry for entry in self._entries.values() if entry.slot.width and not entry.tensor.is_dist()]
        return {entry.slot.key: entry.tensor for entry in large if _is_kept(entry)}

    def adopt(self, key: str, held: Tensor) -> None:
        """Makes a tensor that other code has kept of an earlier step's state that of this one."""
        if (entry := self._entries.get(key)) is None:
            return
        self._is_seen, values = True, entry.shards.read_whole(entry.param) if entry.shards else entry.home
        tensors.replace_memory(held, values)
        if interception.keeper_of(held):
            interception.keep_values(held, None)
        _undress(entry, in_table=True)
        self._sharded.pop(id(entry.tensor), None)
        entry.tensor = tensors.opened(held) if entry.shards else held
        self._tables.enter(entry.lane.settings.params[entry.param], entry.slot, entry.tensor)
        if entry.shards:  # it stays shown for as long as the holder keeps its twin
            self._sharded[id(entry.tensor)], entry.checksum, self._shown[entry] = entry, tensors.checksum(values), None
            interception.keep_values(entry.tensor, self)

    def show_paged(self) -> None:
        """The user's code is looking into the tables. It need not know that state on the device can give way."""
        if not self._shows_all and (paged := list(filter(_is_only_paged, self._sharded.values()))):
            self._is_seen = self._shows_all = True
            for entry in paged:
                self._show(entry)

    def drop(self, entry: Entry) -> None:
        """The tables no longer have it, and the caller has it in their place."""
        _undress(entry, in_table=True)
        del self._entries[entry.slot.key], self._sharded[id(entry.tensor)]

    def show_all(self) -> None:
        """Other code is about to get every entry, and may give it to any operator."""
        self._is_seen = self._shows_all = True
        for entry in self._sharded.values():
            self._show(entry)

    def around(self, tensor: Tensor, effect: Effect, method: Callable[[], T]) -> T:
        if (entry := self._sharded.get(id(tensor))) is None:
            raise RuntimeError(f"{tensor.name} is of optimizer state that has since been replaced. Get it anew.")
        if entry not in self._shown and not self._shows_all:
            self._hide([other for other in self._shown if other not in self._in_use])
        self._show(entry)
        self._in_use.append(entry)
        try:
            return method()
        finally:
            self._in_use.pop()

    def read(self, tensor: Tensor, start: int, length: int) -> Tensor:
        entry = self._sharded[id(tensor)]
        assert entry.shards
        return entry.shards.read(entry.param, start, length)

    def hold(self, tensor: Tensor) -> Callable[[], None]:
        entry = self.around(tensor, Effect.READS, lambda: self._in_use[-1])
        self._in_use.insert(0, entry)
        return lambda: self._in_use.remove(entry)

    @property
    def is_exposed(self) -> bool:
        """Whether other code may have a reference to any of the state."""
        return self._is_seen or self._tables.are_used()

    def take_changes(self) -> None:
        if self.is_exposed:
            for entry in self._entries.values():
                self._take_change(entry)
        self._shows_all = False
        self._hide(list(self._shown))

    def refresh(self) -> None:
        """Brings sharded entries up to date of which other code has kept a view through a step."""
        for entry in self._shown:
            assert entry.shards
            self._link.copy(tensors.flat(entry.tensor), entry.shards.read_whole(entry.param))
            entry.checksum = tensors.checksum(self._values(entry.tensor))

    def _file(self, entry: Entry) -> None:
        slot, length = entry.slot, int(np.prod(entry.slot.own_shape))
        values = devices.host_zeros(length, slot.dtype) if entry.home is None else entry.home
        values = values if entry.lane.state.is_loose(slot) else tensors.view(values, 0, length, slot.own_shape)
        param = entry.lane.settings.params[entry.param]
        values = values if slot.own_shape == slot.shape else meshes.like(param, values)
        _undress(entry, in_table=False)
        self._sharded.pop(id(entry.tensor), None)
        self._shown.pop(entry, None)
        entry.tensor = tensors.opened(values) if entry.shards else values
        self._tables.enter(param, slot, entry.tensor)
        if entry.shards:
            self._sharded[id(entry.tensor)] = entry
            interception.keep_values(entry.tensor, self)
            absence.make_absent(entry.tensor)

    def _take_change(self, entry: Entry) -> None:
        found = self._tables.find(entry.slot)
        if found is entry.tensor and (
            entry in self._shown or absence.is_absent(found)
            if entry.home is None
            else Tensor.data_ptr(tensors.local(found)) == entry.home.data_ptr()
        ):
            return
        values = self._values(self._first_value(entry) if found is None else found, entry.slot)
        if found is not None and entry.lane.state.is_loose(entry.slot):
            entry.tensor, entry.home, found.name = found, found, entry.slot.key
            return entry.lane.state.replace_loose(entry.param, entry.slot, found)
        if entry.home is not None:
            self._link.copy(entry.home, values)
        elif entry.shards:
            entry.shards.edits[entry.param] = self._link.host_copy(values)
        if found is not None and entry.home is not None:
            entry.tensor, found.name = found, entry.slot.key
            tensors.replace_memory(found, entry.home)
        elif found is not None and found is entry.tensor:
            absence.make_absent(found)
        else:
            self._file(entry)

    def _first_value(self, entry: Entry) -> Tensor:
        """For an entry that was deleted: what the optimizer would create in its place."""
        if entry.slot.name == MASTER:
            return entry.lane.settings.params[entry.param].detach().astype("float32")
        return tensors.shaped(filled(entry.slot, int(np.prod(entry.slot.own_shape))), entry.slot.own_shape)

    def _values(self, tensor: Tensor, slot: Slot | None = None) -> Tensor:
        """In host memory."""
        if slot and (tuple(tensors.own_shape(tensor)), tensors.dtype_name(tensor.dtype)) != (
            slot.own_shape,
            slot.dtype,
        ):
            raise RuntimeError(
                f"The optimizer's {slot.key} was changed to {tensors.form(tensor)}, and has to stay "
                f"{slot.dtype}{list(slot.shape)}. To change the form of the state, give the trainer a new optimizer."
            )
        return self._link.to_host(tensors.contiguous(tensor))

    def _show(self, entry: Entry) -> None:
        if entry.shards and absence.is_absent(entry.tensor):
            values = entry.shards.read_whole(entry.param)
            tensors.replace_memory(entry.tensor, self._link.host_copy(values) if entry.shards.edits else values)
            entry.checksum, self._shown[entry] = tensors.checksum(values), None

    def _hide(self, entries: list[Entry]) -> None:
        for entry in entries:
            assert entry.shards
            if (checksum := tensors.checksum(self._values(entry.tensor, entry.slot))) != entry.checksum:
                entry.shards.edits[entry.param] = self._link.host_copy(tensors.contiguous(entry.tensor))
                entry.checksum = checksum
            if not (references.is_shared(entry.tensor) or (_is_only_paged(entry) and _is_kept(entry))):
                absence.make_absent(entry.tensor)
                del self._shown[entry]


def _undress(entry: Entry, *, in_table: bool) -> None:
    """Unless other code has it. A tensor that dies with a keeper leaves that alive: Paddle never releases its class."""
    if interception.keeper_of(entry.tensor) and sys.getrefcount(entry.tensor) < _OWN_REFERENCES + in_table:
        interception.keep_values(entry.tensor, None)


def _is_kept(entry: Entry) -> bool:
    return sys.getrefcount(entry.tensor) > _OWN_REFERENCES or references.owners_of_tensor(entry.tensor) > 1


def _is_only_paged(entry: Entry) -> bool:
    return entry.lane.layout.ranks == 1 and entry.lane.state.store.columns[entry.slot.name].is_paged
