"""An optimizer that needs whole tensors, on sharded state: all ranks gather a bucket, update it and keep a share."""

from collections.abc import Mapping

import numpy as np

from trainer_plugins.buckets import Bucket
from trainer_plugins.compat.collectives import Ranks
from trainer_plugins.parallel.sharded_weights import ShardedWeights
from trainer_plugins.parallel.shards import gathered
from trainer_plugins.storage.columns import Column, Window
from trainer_plugins.storage.link import Link
from trainer_plugins.updates.lane import Lane
from trainer_plugins.updates.operator import Operator
from trainer_plugins.updates.settings import Scales


class WholeOperator(Operator):
    def __init__(self, ranks: Ranks, link: Link, lane: Lane, active: np.ndarray, scales: Scales) -> None:
        super().__init__(lane, active, scales)
        self._ranks, self._link = ranks, link

    def __call__(self, bucket: Bucket, grads: Column, state: Mapping[str, Column]) -> None:
        weights, whole = self._lane.weights, {name: self._whole(column, bucket) for name, column in state.items()}
        if isinstance(weights, ShardedWeights):
            weights.gather(bucket.whole.block)
        super().__call__(bucket, self._whole(grads, bucket), whole)
        for name, column in state.items():
            self._link.copy(column.view(bucket.share), whole[name].view(bucket.share))
        if isinstance(weights, ShardedWeights):
            weights.drop(bucket.whole.block, keep_changes=True)

    def _whole(self, column: Column, bucket: Bucket) -> Window:
        values = gathered(column, bucket, self._ranks, self._link)
        return Window(values, bucket.whole, values.shape[0] // bucket.whole.length)
