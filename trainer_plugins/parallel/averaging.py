"""Levels 0 and 1: every rank adds up its own whole gradients, and they are averaged when they are wanted."""

import numpy as np

from trainer_plugins.compat import grads
from trainer_plugins.compat.collectives import Ranks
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

    def average(self, active: np.ndarray, *, whole: bool) -> None:
        """Unless the `whole` average is wanted, only this rank's shares are right afterwards."""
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
            for bucket in self._lane.layout.buckets_of[block]:
                self._gather(bucket)
        self.reset()

    def reset(self) -> None:
        self._holds[:] = _LOCAL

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
