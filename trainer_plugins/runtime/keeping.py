"""What a fetcher leaves on the device under `--offload_auto`, and gives up under pressure. See Note [Giving way].

Note [Spare copies]
`generate` and an evaluation run pass after pass over weights that do not change, and need no room for gradients, saved
activations or state. So there a streamed group is evicted as always, but its buffer is kept, and serves its next visit.
Those that come first are kept, until the room is used: the layers run in a cycle, so a cache of the latest would never
hit. From the second pass on they also take the room of the optimizer's state, whose way out and back two passes repay.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from trainer_plugins.groups.group import Group, State
from trainer_plugins.groups.page_source import PageSource
from trainer_plugins.hooks import backward
from trainer_plugins.hooks.saved_tensors import PackedWeight
from trainer_plugins.memory.pressure import IDLE, Cost, Giver, Pressure


def savers(group: Group) -> int:
    """It rises by one for each node of a gradient graph that saves one of the tensors, and falls when that has run."""
    return sum(map(PackedWeight.waiting_owners, group.tensors))


class Spares(Giver):
    """Those of all the models of a job. See Note [Spare copies]."""

    def __init__(self, pressure: Pressure) -> None:
        self.pressure = pressure
        self.patience: float = 0  # the visits of a group before one is kept. In a step, a pass seldom repeats
        self.are_lasting = False  # whether no step changes any, and the placement has room for all
        self._kept: dict[Group, None] = {}
        self._visits: Counter[Group] = Counter()
        self._is_reading, self._is_full = True, False
        pressure.add(self)

    def begin_pass(self, *, has_gradients: bool) -> None:
        self.pressure.raise_interruption()
        if has_gradients:
            self.drop()
        self._is_reading = not has_gradients

    def drop(self, *, even_lasting: bool = False) -> None:
        """Gradients need the room, or the weights are about to change."""
        self._visits.clear()
        self._is_reading = self._is_full = False
        while self._kept and (even_lasting or not self.are_lasting):
            self._kept.popitem()[0].spare = None

    def evict(self, group: Group, reserve: int) -> None:
        """Its buffer is kept if that leaves `reserve` bytes for the groups that are not."""
        is_kept = group.spare is not None or (group.can_be_spared() and self._admits(group, reserve))
        group.evict(keeps_spare=is_kept)
        if group.spare:
            self._kept[group] = None

    def fill(self, groups: Iterable[Group], reserve: int) -> None:
        """Ahead of a step, for those that last."""
        for group in groups if self.are_lasting else ():
            is_due = group.state is State.EVICTED and not (group.spare or group.is_stack or group.source.stays)
            if is_due and group.source.edition() and self.pressure.room() >= reserve + group.source.size:
                group.bring(for_pass=True)
                self.evict(group, 0)

    def give_way(self, cost: Cost) -> Iterator[None]:
        for group in reversed(list(self._kept)) if cost is Cost.COPIES else ():
            if group.state is State.EVICTED:
                del self._kept[group]
                group.spare, self._is_full = None, True
                yield

    def spare_bytes(self) -> int:
        return sum(group.source.size for group in self._kept if group.spare)

    def _admits(self, group: Group, reserve: int) -> bool:
        self._visits[group] += 1
        is_reading = self._is_reading and not backward.is_running()
        repeats = math.inf if self.are_lasting else self._visits[group] - self.patience if is_reading else 0
        if repeats < 1 or self._is_full:
            return False
        self.pressure.expect_more()
        if (lack := reserve - self.pressure.room()) > 0:
            self.pressure.give_up(lack, IDLE if 1 < repeats < math.inf else [Cost.ZEROS])
        return self.pressure.room() >= reserve


class Staying(Giver):
    """The groups of one model that stay resident between their layers' calls."""

    def __init__(self, pressure: Pressure, end_loans: Callable[[], None]) -> None:
        """`end_loans` finds the borrowed groups to which nothing refers any more."""
        self._pressure, self._end_loans = pressure, end_loans
        self._savers: dict[Group, int] = {}  # when each was last let go
        pressure.add(self)

    def add(self, group: Group) -> None:
        self._savers.pop(group, None)
        self._savers[group] = savers(group)

    def bring_back(self, groups: Iterable[Group]) -> None:
        """Those that have given way, if there is room for them again."""
        for group in groups:
            if group.source.stays and not group.is_present and self._pressure.room() >= group.source.size:
                group.bring()
                self.add(group)

    def forget(self, group: Group) -> None:
        self._savers.pop(group, None)

    def give_way(self, cost: Cost) -> Iterator[None]:
        """More savers than before mean an operator, or a graph, that has got a tensor without our knowing."""
        if cost is Cost.WEIGHTS:
            self._end_loans()
            for group, before in reversed(list(self._savers.items())):
                is_free = group.state is State.RESIDENT and not (group.holders or group.is_changing)
                if is_free and savers(group) <= before and not group.is_viewed() and _fits_its_page(group):
                    group.evict()
                    yield


def _fits_its_page(group: Group) -> bool:
    return isinstance(group.source, PageSource) and group.source.fits_its_page()
