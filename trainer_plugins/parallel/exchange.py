"""The stages of the step that talk to other ranks."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np

from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.averaging import Averager
from trainer_plugins.parallel.data_parallel import Parallel
from trainer_plugins.parallel.early_averaging import EarlyAveraging
from trainer_plugins.parallel.gathering import publish_on_hosts
from trainer_plugins.parallel.schedule import Request, Schedule
from trainer_plugins.updates.lane import Lane

T = TypeVar("T")


class Edited(Protocol):
    """Values that the user's code may have changed on each rank, and that the ranks then have to agree on."""

    def has_edits(self) -> bool: ...

    def commit(self) -> None: ...


class Job:
    """A method that all ranks run when one asks. It takes a `Request`, and then the arguments."""

    def __init__(self, method: Callable[..., None], schedule: Schedule | None) -> None:
        self._method, self._schedule = method, schedule
        self._call = schedule and schedule.add(method)

    def touch(self, what: str, *args: Hashable) -> None:
        if self._schedule and self._call:
            return self._schedule.touch(self._call(*args), what)
        self._method(Request(own=True, askers=1), *args)

    def before_change(self, *args: Hashable) -> None:
        if self._schedule and self._call:
            return self._schedule.before_change(self._call(*args))
        self._method(Request(own=True, askers=1), *args)


class Exchange:
    """Without data parallelism there are only norms to add up, along the axes of a mesh that split parameters."""

    sharded = False
    count = 1  # of ranks

    def __init__(self, splits: Mapping[str, Ranks]) -> None:
        self._splits = splits

    def job(self, method: Callable[..., None]) -> Job:
        return Job(method, None)

    def meet(self, edited: Sequence[Edited] = ()) -> None:
        """Serves the other ranks until all are here, and then commits what any of them has edited."""
        for values in edited:
            if values.has_edits():
                values.commit()

    def anywhere(self, masks: list[np.ndarray]) -> list[np.ndarray]:
        """What is true on any rank."""
        return masks

    def of_all_ranks(self, value: T) -> list[T]:
        """Serves the other ranks until all are here."""
        return [value]

    def foreign_collectives(self) -> int:
        """How many collectives other code has started so far."""
        return 0

    def reduce(self, present: Sequence[np.ndarray], *, whole: bool = False) -> None:
        """Averages those gradients that are not yet averaged: this rank's shares of them, or the `whole`."""

    def before_adding(self) -> None:
        """A backward pass is about to add to the gradients."""

    def before_gradient(self, lane: Lane, index: int) -> None:
        """The backward pass is about to add to one parameter's gradient."""

    def keep_local(self, lane: Lane, index: int) -> None:
        """The user's code touches this rank's own gradient of a parameter."""

    def finish(self) -> None:
        """Makes the kernels launched from now on wait for the averages that were started early."""

    def release(self) -> None:
        """Training has ended."""

    def cleared(self) -> None:
        """The gradients have been cleared."""

    def counts(self, lane: Lane) -> bool:
        """Whether this rank adds the lane's norms to the totals."""
        return all(axis in lane.traits.split_axes or ranks.rank == 0 for axis, ranks in self._splits.items())

    def total(self, squares: np.ndarray, overflow: bool) -> tuple[np.ndarray, bool]:
        sums = np.append(squares, overflow)
        for ranks in self._splits.values():
            sums = ranks.total(sums)
        return sums[:-1], bool(sums[-1])

    def publish(self, updated: Sequence[np.ndarray]) -> None:
        """Gives every rank the new weights."""


class RankExchange(Exchange):
    def __init__(
        self,
        lanes: Sequence[Lane],
        schedule: Schedule,
        parallel: Parallel,
        link: Link,
        splits: Mapping[str, Ranks],
        *,
        sharded: bool,
    ) -> None:
        super().__init__(splits)
        self._schedule, self.sharded, self.count = schedule, sharded, schedule.ranks.count
        self._lanes, self._ranks, self._link = lanes, schedule.ranks, link
        self._averagers = {lane: Averager(lane, self._ranks, link) for lane in lanes if lane.traits.level < 2}
        self._early = {
            lane: EarlyAveraging(lane, averager, schedule, parallel)
            for lane, averager in self._averagers.items()
            if link.remote and (not lane.gradients.taken or lane.gradients.column.is_paged)
        }

    def job(self, method: Callable[..., None]) -> Job:
        return Job(method, self._schedule)

    def meet(self, edited: Sequence[Edited] = ()) -> None:
        everyone = self._schedule.values([number for number, values in enumerate(edited) if values.has_edits()])
        self.finish()
        for number in sorted(set().union(*everyone)):
            edited[number].commit()

    def anywhere(self, masks: list[np.ndarray]) -> list[np.ndarray]:
        everyone = self._schedule.values([mask.tobytes() for mask in masks])
        return [np.any([np.frombuffer(mask, bool) for mask in found], axis=0) for found in zip(*everyone, strict=True)]

    def of_all_ranks(self, value: T) -> list[T]:
        return self._schedule.values(value)

    def foreign_collectives(self) -> int:
        return self._schedule.foreign_collectives

    def reduce(self, present: Sequence[np.ndarray], *, whole: bool = False) -> None:
        for lane, active in zip(self._lanes, present, strict=True):
            lane.gradients.include(active)
            if lane in self._early:
                self._early[lane].end_pass()
            if lane in self._averagers:
                self._averagers[lane].average(active, whole=whole)

    def before_adding(self) -> None:
        for averager in self._averagers.values():
            averager.before_adding()
        for early in self._early.values():
            early.end_pass()

    def before_gradient(self, lane: Lane, index: int) -> None:
        if lane in self._early:
            self._early[lane].before_gradient(index)

    def keep_local(self, lane: Lane, index: int) -> None:
        if lane in self._early:
            self._early[lane].keep_local(index)

    def finish(self) -> None:
        for averager in self._averagers.values():
            averager.finish()

    def release(self) -> None:
        for early in self._early.values():
            early.is_on = False

    def cleared(self) -> None:
        for averager in self._averagers.values():
            averager.reset()
        for early in self._early.values():
            early.cleared()

    def counts(self, lane: Lane) -> bool:
        return super().counts(lane) and (not self.sharded or lane.layout.ranks > 1 or self._ranks.rank == 0)

    def total(self, squares: np.ndarray, overflow: bool) -> tuple[np.ndarray, bool]:
        """With nothing sharded, each rank clips by its own norms, as under the stock trainer."""
        sums = self._schedule.total(np.append(squares if self.sharded else [], overflow))
        return super().total(sums[:-1] if self.sharded else squares, bool(sums[-1]))

    def publish(self, updated: Sequence[np.ndarray]) -> None:
        for lane, active in zip(self._lanes, updated, strict=True):
            if lane.layout.ranks > 1 and lane.rule.elementwise and lane.traits.level < 3:
                column = lane.weights.column
                for bucket in lane.layout.touched(active):
                    if lane.traits.streamed:
                        publish_on_hosts(column, lane.layout, bucket, self._ranks, self._link)
                    else:
                        self._ranks.all_gather(column.view(bucket.whole), column.view(bucket.share))
