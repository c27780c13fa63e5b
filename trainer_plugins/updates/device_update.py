"""The device update: state streams through the device, where the optimizer's own operator runs."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import paddle

from trainer_plugins.compat.paddle.streams import Mark
from trainer_plugins.memory.columns import Column, Window
from trainer_plugins.memory.link import Link, Pairs, Transfer
from trainer_plugins.planning.layout import Bucket
from trainer_plugins.updates.lane import Lane, Update
from trainer_plugins.updates.operator import Operator
from trainer_plugins.updates.settings import Scales


class _Staged(NamedTuple):
    upload: Transfer
    weights: Column
    gradients: Column
    state: Mapping[str, Column]
    write_back: Pairs


class DeviceUpdate(Update):
    """At most three buckets are on the device: one arriving, one being updated and one leaving."""

    def __init__(self, lane: Lane, link: Link, operator: Callable[[Lane, np.ndarray, Scales], Operator]) -> None:
        self._lane, self._link, self._operator = lane, link, operator

    def apply(self, active: np.ndarray, scales: Scales, ready: Mark | None, *, overlaps: bool) -> None:
        store, link = self._lane.state.store, self._link
        link.worker.finish_queue()
        operator = self._operator(self._lane, active, scales)
        buckets = self._lane.layout.touched(active)
        leaving: tuple[Bucket, Transfer] | None = None
        with store.visiting(buckets):
            coming = self._stage(buckets[0])
            for turn, bucket in enumerate(buckets):
                staged = coming
                if turn + 1 < len(buckets):
                    coming = self._stage(buckets[turn + 1])
                staged.upload.precede_compute()
                operator(bucket, staged.weights, staged.gradients, staged.state)
                download = link.download(staged.write_back, link.mark() if staged.write_back else None)
                self._retire(leaving)
                leaving = bucket, download
                staged.upload.wait()  # the host's side may be a window that is about to be filled again
            self._retire(leaving)
        operator.finish()

    def _retire(self, leaving: tuple[Bucket, Transfer] | None) -> None:
        if leaving is not None:
            leaving[1].wait()
            self._lane.state.store.close(leaving[0])

    def _stage(self, bucket: Bucket) -> _Staged:
        pairs: Pairs = []
        state = {name: self._on_device(c, bucket, pairs) for name, c in self._lane.state.store.open(bucket).items()}
        weights = self._lane.weights.column
        weights = self._on_device(weights, bucket, pairs) if self._lane.rule.elementwise else weights
        write_back = [(source, target) for target, source in pairs]
        gradients = self._on_device(self._lane.gradients.column, bucket, pairs)
        # Kernels already launched may still be using the memory that was just allocated.
        return _Staged(
            self._link.upload(pairs, self._link.mark() if pairs else None), weights, gradients, state, write_back
        )

    def _on_device(self, column: Column, bucket: Bucket, pairs: Pairs) -> Column:
        if not (column.on_host and self._link.remote):
            return column
        if column.tensors is not None:
            window = Window(paddle.zeros([bucket.share.length], column.dtype), bucket.share)
            pairs += [(window.view(segment), column.view(segment)) for segment in bucket.segments]
            return window
        source = column.view(bucket.share)
        pairs.append((paddle.empty(source.shape, column.dtype), source))
        return Window(pairs[-1][0], bucket.share, source.shape[0] // bucket.share.length)
