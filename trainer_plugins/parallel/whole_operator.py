"""An optimizer that needs whole tensors, on sharded state: all ranks gather a bucket, update it and keep a share."""

from collections.abc import Mapping

import numpy as np

from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.memory.columns import Column, Window
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.gathering import gathered
from trainer_plugins.planning.layout import Bucket
from trainer_plugins.updates.lane import Lane
from trainer_plugins.updates.operator import Operator
from trainer_plugins.updates.settings import Scales


class WholeOperator(Operator):
    def __init__(self, ranks: Ranks, link: Link, lane: Lane, active: np.ndarray, scales: Scales) -> None:
        super().__init__(lane, active, scales)
        self._ranks, self._link = ranks, link

    def __call__(self, bucket: Bucket, weights: Column, gradients: Column, state: Mapping[str, Column]) -> None:
        whole = {name: self._whole(column, bucket) for name, column in state.items()}
        super().__call__(bucket, weights, self._whole(gradients, bucket), whole)
        for name, column in state.items():
            self._link.copy(column.view(bucket.share), whole[name].view(bucket.share))

    def _whole(self, column: Column, bucket: Bucket) -> Window:
        values = gathered(column, bucket, self._ranks, self._link)
        return Window(values, bucket.whole, values.shape[0] // bucket.whole.length)
