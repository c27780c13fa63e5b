"""The stages of the step that talk to other ranks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from trainer_plugins.compat import grads, tensors
from trainer_plugins.compat.collectives import Ranks
from trainer_plugins.compat.slots import Slot
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.gathering import to_host
from trainer_plugins.parallel.schedule import Schedule
from trainer_plugins.updates.lane import Lane

WholeState = list[tuple[Tensor, list[tuple[Slot, Tensor]]]]  # for each parameter


class Exchange:
    """Without data parallelism there are only norms to add up, along the axes of a mesh that split parameters."""

    sharded = False

    def __init__(self, splits: Mapping[str, Ranks]) -> None:
        self._splits = splits

    def meet(self) -> None:
        """Serves the other ranks until all are here."""

    def reduce(self, present: list[np.ndarray]) -> list[np.ndarray]:
        """Averages the gradients, and returns which parameters have one on any rank."""
        return present

    def counts(self, lane: Lane) -> bool:
        """Whether this rank adds the lane's norms to the totals."""
        return all(axis in lane.traits.split_axes or ranks.rank == 0 for axis, ranks in self._splits.items())

    def total(self, sums: np.ndarray) -> np.ndarray:
        for ranks in self._splits.values():
            sums = ranks.total(sums)
        return sums

    def publish(self, updated: Sequence[np.ndarray]) -> None:
        """Gives every rank the new weights."""

    def whole_state(self) -> WholeState:
        """The sharded slots in their stock shapes, in host memory. The other ranks serve this from the schedule."""
        return []


class RankExchange(Exchange):
    def __init__(
        self,
        lanes: Sequence[Lane],
        schedule: Schedule,
        link: Link,
        splits: Mapping[str, Ranks],
        *,
        sharded: bool,
    ) -> None:
        super().__init__(splits)
        self._schedule, self.sharded = schedule, sharded
        self._lanes, self._ranks, self._link = lanes, schedule.ranks, link
        self._ask_for_state = schedule.add(self._gather_state)
        self._whole_state: WholeState = []

    def meet(self) -> None:
        if self.sharded:
            self._schedule.end_step()

    def reduce(self, present: list[np.ndarray]) -> list[np.ndarray]:
        if not present:
            return present
        anywhere = np.split(self._ranks.total(np.concatenate(present)) > 0, np.cumsum([len(p) for p in present])[:-1])
        for lane, active in zip(self._lanes, anywhere, strict=True):
            lane.gradients.include(active)
            if lane.traits.level < 2:
                self._average(lane, active)
        return anywhere

    def counts(self, lane: Lane) -> bool:
        return super().counts(lane) and (lane.layout.ranks > 1 or self._ranks.rank == 0)

    def total(self, sums: np.ndarray) -> np.ndarray:
        return super().total(self._ranks.total(sums))

    def publish(self, updated: Sequence[np.ndarray]) -> None:
        for lane, active in zip(self._lanes, updated, strict=True):
            if lane.layout.ranks > 1 and lane.rule.elementwise and lane.weights.resident:
                for bucket in lane.layout.touched(active):
                    self._ranks.all_gather(
                        lane.weights.column.view(bucket.whole), lane.weights.column.view(bucket.share)
                    )

    def whole_state(self) -> WholeState:
        if self.sharded:
            self._ask_for_state()
        state, self._whole_state = self._whole_state, []
        return state

    def _average(self, lane: Lane, active: np.ndarray) -> None:
        column = lane.gradients.column
        for bucket in lane.layout.touched(active):
            # Scaled before the sum, which could overflow fp16.
            values = grads.scaled(self._link.to_device(column.view(bucket.whole)), 1 / self._ranks.count)
            if lane.layout.ranks > 1:
                values = self._ranks.reduce_scatter(values)
            else:
                self._ranks.all_reduce(values)
            if (home := column.view(bucket.share)).data_ptr() != values.data_ptr():
                self._link.copy(home, values)

    def _gather_state(self, asked: bool) -> None:
        for lane in (lane for lane in self._lanes if lane.layout.ranks > 1):
            starts = [0, *accumulate(block.size for block in lane.layout.blocks)]
            for name, column in lane.state.store.columns.items():
                width = column.width
                whole = lane.state.store.spare(starts[-1] * width, column.dtype) if asked else None
                for start, block in zip(starts, lane.layout.blocks, strict=False):
                    target = None if whole is None else tensors.view(whole, start * width, block.size * width)
                    to_host(column, lane.layout.buckets_of[block.number], self._ranks, self._link, target)
                for param in np.flatnonzero(lane.state.exists) if whole is not None else ():
                    place, (slot,) = lane.layout.places[param], (s for s in lane.state.slots[param] if s.name == name)
                    view = tensors.view(
                        whole, (starts[place.block] + place.start) * width, place.length * width, slot.own_shape
                    )
                    self._whole_state.append((lane.settings.params[param], [(slot, view)]))
