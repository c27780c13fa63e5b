"""The bytes that one rank needs to train a model with AdamW in a mode, activations aside."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer_plugins.commands.modes import Mode
from trainer_plugins.commands.shapes import Shape
from trainer_plugins.pipeline import DISK_WINDOWS, GRADIENT_COPIES, PIPELINE_BUCKETS, PIPELINE_ELEMENTS, UPDATE_WINDOWS


class Footprint(NamedTuple):
    device: int
    host: int
    disk: int


@dataclass(frozen=True)
class Job:
    shape: Shape
    half: bool  # O2: weights and gradients of 2 bytes, and fp32 master weights
    ranks: int
    accumulates: bool
    bucket_mb: float

    @property
    def weight(self) -> int:
        """The bytes of a weight, and of its gradient."""
        return 2 if self.half else 4

    @property
    def state(self) -> int:
        return 12 if self.half else 8

    def footprint(self, mode: Mode) -> Footprint:
        offloaded = mode.ratio * self.state * self._held(mode, 1)
        return Footprint(
            device=round(self._device(mode) + self.shape.buffer_bytes),
            host=round(self._host_buffers(mode) + (0 if mode.disk else offloaded)),
            disk=round(offloaded if mode.disk else 0),
        )

    def _shards(self, mode: Mode, level: int = 1) -> int:
        """Into how many parts a thing is cut that is sharded from `level` on."""
        return self.ranks if (mode.level or 0) >= level else 1

    def _held(self, mode: Mode, level: int) -> float:
        return self.shape.parameters / self._shards(mode, level)

    def _bucket(self, mode: Mode) -> float:
        """The elements of the largest bucket."""
        elements = min(self.bucket_mb * 2**20 / 4, self.shape.parameters)
        if mode.level == 3:  # no bucket spans two layers
            elements = min(elements, max(self.shape.sizes))
        if mode.ratio:
            longer = 0 if mode.disk else mode.ratio * self.shape.parameters / PIPELINE_BUCKETS
            elements = min(elements, max(PIPELINE_ELEMENTS, longer))
        return elements if max(self.shape.sizes) >= elements else _fullest(self.shape.sizes, elements)

    def _device(self, mode: Mode) -> float:
        state = (1 - mode.ratio) * self.state * self._held(mode, 1)
        weights = self.weight * self._held(mode, 3)
        gradients = 0 if mode.gradients else self.weight * self._held(mode, 2)
        training = weights + gradients + max(self.weight * self._in_backward(mode), self._in_step(mode))
        # At level 3 the weights become whole again when training ends, and the last of them is copied.
        afterwards = self.weight * (self.shape.parameters + max(self.shape.sizes)) if mode.level == 3 else 0
        return state + max(training, afterwards)

    def _in_backward(self, mode: Mode) -> float:
        """The elements of gradients, and of gathered weights, that exist for a moment."""
        largest, bucket, level = max(self.shape.sizes), self._bucket(mode), mode.level or 0
        fresh = max(largest, 3 * self.shape.tied)  # a tied weight gets two gradients, and then their sum
        if level < 2:
            if not mode.gradients:
                return fresh
            # Gradients stay until their copies have ended, which for the last one is in the next backward pass.
            usual = self.shape.largest_in_layer
            leaving = min(GRADIENT_COPIES - 1, math.ceil(GRADIENT_COPIES / math.ceil(usual / bucket)))
            if self.shape.other_tables:  # they come just before the words', and no large output layer comes after
                return max(largest + self.shape.other_tables, (1 + leaving) * usual)
            return max(fresh, 2 * largest * self.accumulates, largest + leaving * usual)
        reduced = bucket / self.ranks * (GRADIENT_COPIES if mode.gradients else 1)
        if level == 3:  # one layer's weights, and its block of gradients
            return largest + max(fresh, 2 * largest) + reduced
        unfinished = min(self.shape.parameters, max(largest, bucket) + 2 * bucket)  # blocks that await a gradient
        return max(fresh, largest + unfinished) + reduced

    def _in_step(self, mode: Mode) -> float:
        """The bytes of a tensor cast to fp32 for its norm, or of a bucket that is being reduced."""
        # State that stays on the device is not cut into the smaller buckets of the pipeline.
        bucket, shards = self._bucket(mode if mode.ratio == 1 else replace(mode, ratio=0)), self._shards(mode)
        cast = 4 * min(max(self.shape.sizes), bucket / shards) if self.half and mode != Mode() else 0
        reduced = self.weight * bucket * (1 / shards + mode.gradients) if mode.level == 1 else 0
        return max(0 if mode.gradients else cast, reduced)

    def _host_buffers(self, mode: Mode) -> float:
        """Offloaded gradients, and the windows through which buckets pass."""
        if not mode.ratio:
            return 0
        bucket, share = self._bucket(mode), self._bucket(mode) / self._shards(mode)
        count = math.ceil(mode.ratio * self.shape.parameters / bucket)
        total = min(UPDATE_WINDOWS, count) * share * self.weight * (1 if mode.gradients else 2)
        if mode.gradients:
            total += self._held(mode, 2) * (4 if self.accumulates else self.weight)
            total += GRADIENT_COPIES * bucket * self.weight * self.accumulates
        return total + min(DISK_WINDOWS, count) * share * self.state * mode.disk


def _fullest(sizes: list[int], capacity: float) -> int:
    """The largest of the buckets that tensors fill in order, when none is split."""
    filled = [0]
    for size in sizes:
        if filled[-1] + size > capacity:
            filled.append(0)
        filled[-1] += size
    return max(filled)
