"""Brings groups to the device when they are needed, prefetches those that come next, and evicts the unused."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice, takewhile
from typing import Protocol

from trainer_plugins.compat.paddle import devices
from trainer_plugins.foundation.log import size_text
from trainer_plugins.groups.group import Group, State
from trainer_plugins.groups.registry import Groups
from trainer_plugins.memory.room import Room
from trainer_plugins.runtime.forecast import Forecast, GuardedForecast
from trainer_plugins.runtime.keeping import Spares, Staying

_IN_A_PASS = "Add --offload_activations or --recompute, or use a smaller batch."
_FOR_A_STACK = (
    "Its experts come up one at a time only where their layer says `self.weight[e]` with an integer, and this code "
    "uses them all at once. Loop over the experts, or take a larger card."
)
_EXPERTS_AHEAD = 3  # groups: the matrices of one expert, or more
_FOR_THE_USER = "Each weight that your code refers to stays on the device: keep `weight.cpu()` or its name instead."


class Peers(Protocol):
    """Whoever a source needs, and who may need this process in turn."""

    def batch(self) -> AbstractContextManager[None]:
        """The fetches that start inside are asked for together."""
        return nullcontext()

    def touching(self, what: str) -> AbstractContextManager[None]:
        """Inside, a fetch is for the user's code, of which the peers may know nothing."""
        return nullcontext()

    def end_pass(self) -> None:
        return


class Alone(Peers):
    pass


class Fetcher:
    """It decides nothing about how long a group stays: whoever needs one puts itself among the group's `holders`."""

    def __init__(self, groups: Groups) -> None:
        self.peers: Peers = Alone()
        self.present: dict[Group, None] = {}  # it may also list some that have left since
        self.ahead = 0  # how many bytes are prefetched
        self.reads_files = False  # whether passes do
        self.has_experts = False
        self.spares: Spares | None = None
        self.staying: Staying | None = None
        self._reading: dict[Group, None] = {}
        self._groups, self._room = groups, Room()
        self._loading: dict[Group, None] = {}
        # Experts have one of their own, so that the layer after them is foreseen whichever of them run.
        self._forecast, self._routes = Forecast[Group](), GuardedForecast[Group]()

    def on_device(self) -> set[Group]:
        """The groups that have memory there for the time being."""
        found = (*self.present, *self._loading)
        return {group for group in found if group.state is not State.EVICTED and not group.source.stays}

    def forget(self) -> None:
        """The groups have changed."""
        self._cancel()
        self._read([])
        self._forecast, self._routes = Forecast(), GuardedForecast()

    def for_pass(self, needed: list[Group], *, backward: bool) -> None:
        self.evict_unused()
        if self.staying:
            self.present.update(dict.fromkeys(needed))
        for group in needed:
            if group.shows_originals:
                group.switch(for_pass=True)
        if missing := [group for group in needed if not group.is_present]:
            planned = [group for group in missing if group.origin is None and not group.is_routed]
            self._forecast.note(planned, backward=backward)
            experts = self._experts_after(missing, backward=backward) if self.has_experts else []
            if self.reads_files:
                self._read_ahead([*missing, *experts])
            coming, room = list[Group](), self.ahead
            for group in self._forecast.coming():
                # The next group is worth waiting for: started later, its copy would follow this layer's kernels.
                if room <= 0 or (coming and group.state is State.EVICTED and not group.source.is_ready()):
                    break
                for one in (group, *group.companions):
                    coming.append(one)
                    room -= one.source.size
            if experts:
                coming[:0] = takewhile(lambda group: group.source.is_ready(), experts)
            with devices.stage("fetch weights"):
                self._cancel(keep={*missing, *coming, *experts})
                self._bring(missing, coming, _IN_A_PASS)
            if self.reads_files:
                self._read_ahead(experts)

    def expect(self, needed: list[Group]) -> None:
        """A micro-batch waits for them. Where no forecast has said so, they start now, while the others still run."""
        absent = [group for group in needed if group.state is State.EVICTED]
        if absent and sum([group.source.size for group in self._loading]) < self.ahead:
            self._bring([], absent, _IN_A_PASS)

    def for_user(self, needed: Group, name: str, *, for_pass: bool = False) -> None:
        if needed.source.has_codes and not for_pass:
            needed.cancel()
        if not needed.is_present:
            with self.peers.touching(name):
                self._bring([needed], [], _FOR_THE_USER, for_pass=for_pass)

    def evict_unused(self, groups: Iterable[Group] = ()) -> None:
        """A group that is viewed stays: the view keeps its memory anyway, and may yet be written to."""
        self.present.update(dict.fromkeys(groups))
        for group in list(self.present):
            if group.holders:
                continue
            if group.state is State.BORROWED:
                if group.is_rounded:  # whoever has borrowed it has borrowed the originals
                    group.switch(for_pass=False)
                continue
            if group.is_present and (group.is_routed or group in self._groups):
                if group.source.stays and self.staying:
                    self.staying.add(group)
                elif group.is_viewed():
                    continue
                elif self.spares:
                    self.spares.evict(group, self.ahead)
                else:
                    group.evict()
            del self.present[group]

    def end_pass(self) -> None:
        self._forecast.end_pass()
        self._routes.end_pass()
        self._cancel()

    def _experts_after(self, missing: list[Group], *, backward: bool) -> list[Group]:
        self._routes.note([group for group in missing if group.is_routed], backward=backward)
        return list(islice(self._routes.coming(), _EXPERTS_AHEAD))

    def _read_ahead(self, missing: list[Group]) -> None:
        """As much is read from files ahead of the uploads as is uploaded ahead of the layers."""
        wanted, room, reach = list(missing), self.ahead, 2 * self.ahead
        for group in self._forecast.coming():
            if min(room, reach) <= 0:
                break
            wanted += [group, *group.companions]
            room, reach = room - group.source.size * (group.state is State.EVICTED), reach - group.source.size
        absent = [group for group in wanted if group.state is State.EVICTED and not group.spare]
        self._read([group for group in absent if group.is_routed or group in self._groups])

    def _read(self, wanted: list[Group]) -> None:
        before, self._reading = self._reading, dict.fromkeys(wanted)
        for group in before.keys() - self._reading.keys():
            group.source.forget_reading()
        for group in self._reading:
            group.source.read_ahead()

    def _cancel(self, keep: Collection[Group] = ()) -> None:
        """One that has a holder is waited for by another micro-batch."""
        for group in [group for group in self._loading if not (group in keep or group.holders)]:
            group.cancel()
            del self._loading[group]

    def _bring(self, needed: list[Group], coming: list[Group], remedy: str, *, for_pass: bool = True) -> None:
        urgent = [group for group in needed if group.state is State.EVICTED]
        early = [group for group in dict.fromkeys(coming) if group.state is State.EVICTED and group not in urgent]
        early = [group for group in early if not group.origin or group in self._groups]
        if urgent or early:
            self._prefetch(urgent, self._with_room(early, beside=urgent), remedy, for_pass)
        for group in needed:
            self.present[group] = None
            group.wait()
            self._loading.pop(group, None)

    def _prefetch(self, urgent: list[Group], early: list[Group], remedy: str, for_pass: bool) -> None:
        self._loading.update(dict.fromkeys([*urgent, *early]))
        with self.peers.batch():
            for group in urgent:
                try:
                    group.prefetch(for_pass=for_pass)
                except MemoryError as error:
                    raise _no_room(group, _FOR_A_STACK if group.is_stack and for_pass else remedy) from error
            try:
                for group in early:
                    group.prefetch(for_pass=for_pass)
            except MemoryError:  # the rest can wait until they are needed
                self._room.was_wrong()

    def _with_room(self, coming: list[Group], beside: list[Group]) -> list[Group]:
        """The first of those `coming` that fit. The rest can wait until they are needed.

        It counts before any starts, because a fetch from other ranks takes its memory only when the batch ends.
        """
        size = sum([group.source.size for group in (*beside, *coming) if not group.spare])
        while coming and not self._room.has(size):
            size -= 0 if (last := coming.pop()).spare else last.source.size
        return coming


def _no_room(group: Group, remedy: str) -> MemoryError:
    others = f" and {len(group.tensors) - 1} more tensors" * (len(group.tensors) > 1)
    return MemoryError(
        f"The device has no room for {group.tensors[0].name}{others}, of {size_text(group.source.size)}, beside the "
        f"{size_text(devices.live_bytes())} that it holds. {remedy}"
    )
