"""The host update: gradients come down, one kernel does everything, and the weights go back up."""

import numpy as np

from trainer_plugins.compat.paddle.streams import Mark
from trainer_plugins.compat.paddle.tensors import Tensor, own_shape, shaped
from trainer_plugins.memory.columns import Column, Window
from trainer_plugins.memory.link import Link, Pairs, Transfer, wait_for
from trainer_plugins.planning.depths import UPDATE_WINDOWS
from trainer_plugins.planning.layout import Bucket, Span
from trainer_plugins.planning.specs import MASTER
from trainer_plugins.updates.background_update import BackgroundUpdate
from trainer_plugins.updates.kernel import HostKernel
from trainer_plugins.updates.lane import Lane, Update
from trainer_plugins.updates.settings import Scales

_ACTIVE, _IDLE = 0, -1  # as kinds for `Bucket.runs`


class HostUpdate(Update):
    def __init__(self, lane: Lane, kernel: type[HostKernel], link: Link, background: BackgroundUpdate) -> None:
        self._lane, self._kernel, self._link, self._background = lane, kernel, link, background
        self._views: dict[tuple[int, Span], Tensor] = {}

    def apply(self, active: np.ndarray, scales: Scales, ready: Mark | None, *, overlaps: bool) -> None:
        lane, store = self._lane, self._lane.state.store
        kernel = self._kernel(lane.settings, lane.state.powers, scales)
        if not self._link.remote and store.resident:
            kernel.apply(
                lane.layout.rows, active, lane.gradients.column, lane.weights.column, store.open(lane.layout.buckets[0])
            )
            return
        if lane.gradients.column.on_host and (awaited := lane.weights.expect_update(active)) is not None:
            self._background.start(kernel, active, awaited, overlaps=overlaps)
            return
        self._link.worker.finish_queue()
        buckets, kinds = lane.layout.touched(active), np.where(active, _ACTIVE, _IDLE)
        uploads: list[Transfer] = []
        with store.visiting(buckets):
            coming = self._fetch(buckets[0], 0, kinds, ready)
            for turn, bucket in enumerate(buckets):
                download, gradients, weights = coming
                if turn + 1 < len(buckets):
                    if turn + 1 >= UPDATE_WINDOWS:
                        uploads[turn + 1 - UPDATE_WINDOWS].wait()  # its buffers are the next to be filled
                    coming = self._fetch(buckets[turn + 1], turn + 1, kinds, ready)
                download.wait()
                kernel.apply(bucket.rows, active, gradients, weights, store.open(bucket))
                store.close(bucket)
                uploads.append(
                    self._link.upload(
                        [pair[::-1] for pair in self._pairs(weights, lane.weights.column, bucket, kinds)], ready
                    )
                )
        wait_for(uploads)

    def _fetch(
        self, bucket: Bucket, turn: int, kinds: np.ndarray, ready: Mark | None
    ) -> tuple[Transfer, Column, Column]:
        lane = self._lane
        gradients = self._on_host("gradients", lane.gradients.column, bucket, turn)
        weights = self._on_host("weights", lane.weights.column, bucket, turn)
        pairs = self._pairs(gradients, lane.gradients.column, bucket, kinds)
        if MASTER not in lane.state.store.columns:
            # A host copy would save this, and would miss any change that other code makes to the weights.
            pairs += self._pairs(weights, lane.weights.column, bucket, kinds)
        return self._link.download(pairs, ready), gradients, weights

    def _on_host(self, name: str, column: Column, bucket: Bucket, turn: int) -> Column:
        if column.on_host:
            return column
        role = name, turn % UPDATE_WINDOWS
        return Window(self._link.staging.buffer(role, self._lane.layout.largest_share, column.dtype), bucket.share)

    def _pairs(self, window: Column, column: Column, bucket: Bucket, kinds: np.ndarray) -> Pairs:
        """The bucket's parts in a window and on the device. Making two views takes longer than launching their copy."""
        if window is column:
            return []
        pairs, places = [], self._lane.layout.places
        for run in bucket.runs(kinds, joined=column.tensors is None):
            if column.tensors is not None and run.length == places[run.param].length:
                key, tensor = (window.address(run), run), column.tensors[run.param]
                if key not in self._views:
                    self._views[key] = shaped(window.view(run), own_shape(tensor))
                pairs.append((self._views[key], tensor))
            else:
                pairs.append((window.view(run), column.view(run)))
        return pairs
