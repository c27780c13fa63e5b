"""Levels 0 and 1: every rank adds up its own whole gradients, and they are averaged when they are wanted."""

from functools import partial

import numpy as np

from trainer_plugins.compat.paddle import grads
from trainer_plugins.compat.paddle.collectives import Ranks, Task
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory.in_flight import InFlight
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.gathering import gathered
from trainer_plugins.planning.layout import Bucket
from trainer_plugins.updates.lane import Lane

# What a block holds: this rank's own terms, the average in this rank's shares alone, or the average throughout.
_LOCAL, _SCATTERED, _AVERAGED = range(3)


class Averager:
    """All ranks call each method. An average that more is added to can be averaged again, and stays right."""

    def __init__(self, lane: Lane, ranks: Ranks, link: Link) -> None:
        self._lane, self._ranks, self._link = lane, ranks, link
        self._holds = np.full(len(lane.layout.blocks), _LOCAL)
        self._under_way = InFlight()

    def is_local(self, block: int) -> bool:
        return bool(self._holds[block] == _LOCAL)

    def start(self, block: int) -> None:
        """Starts to average a block that is on the device, beside the kernels that are launched next."""
        column, scatter = self._lane.gradients.column, self._lane.layout.ranks > 1
        started: list[tuple[Task, Bucket, Tensor | None]] = []
        for bucket in self._lane.layout.buckets_of[block]:
            values = grads.scaled(column.view(bucket.whole), 1 / self._ranks.count)
            task, part = (
                self._ranks.start_reduce_scatter(values) if scatter else (self._ranks.start_all_reduce(values), None)
            )
            started.append((task, bucket, part))
        self._holds[block] = _SCATTERED if scatter else _AVERAGED
        self._under_way.add(self._lane.layout.blocks[block].size, partial(self._keep, started))

    def finish(self) -> None:
        """Makes the kernels launched from now on wait for all that was started."""
        self._under_way.finish()

    def reopen(self, block: int) -> None:
        """More is about to be added to it."""
        self.finish()
        for bucket in self._lane.layout.buckets_of[block] if self._holds[block] == _SCATTERED else ():
            self._gather(bucket)
        self._holds[block] = _LOCAL

    def average(self, active: np.ndarray, *, whole: bool) -> None:
        """Unless the `whole` average is wanted, only this rank's shares are right afterwards."""
        self.finish()
        layout = self._lane.layout
        wanted = _AVERAGED if whole or layout.ranks == 1 else _SCATTERED
        buckets = layout.touched(active)
        for bucket in buckets:
            holds = self._holds[bucket.whole.block]
            if holds == _LOCAL:
                self._reduce(bucket, scatter=wanted == _SCATTERED)
            elif holds < wanted:
                self._gather(bucket)
        self._holds[[bucket.whole.block for bucket in buckets]] = wanted

    def before_adding(self) -> None:
        for block in np.flatnonzero(self._holds == _SCATTERED):
            self.reopen(block)
        self.reset()

    def reset(self) -> None:
        self.finish()
        self._holds[:] = _LOCAL

    def _keep(self, started: list[tuple[Task, Bucket, Tensor | None]]) -> None:
        for task, bucket, part in started:
            task.precede_compute()
            if part is not None:
                self._link.copy(self._lane.gradients.column.view(bucket.share), part)

    def _reduce(self, bucket: Bucket, *, scatter: bool) -> None:
        column = self._lane.gradients.column
        # Scaled before the sum, which could overflow fp16.
        values = grads.scaled(self._link.to_device(column.view(bucket.whole)), 1 / self._ranks.count)
        if scatter:
            values = self._ranks.reduce_scatter(values)
        else:
            self._ranks.all_reduce(values)
        if (home := column.view(bucket.share if scatter else bucket.whole)).data_ptr() != values.data_ptr():
            self._link.copy(home, values)

    def _gather(self, bucket: Bucket) -> None:
        column = self._lane.gradients.column
        self._link.copy(column.view(bucket.whole), gathered(column, bucket, self._ranks, self._link))
