"""Level 2: a block's gradients are reduced as soon as all have arrived, and each rank keeps its share."""

from collections.abc import Callable
from functools import partial

import numpy as np

from trainer_plugins.compat import grads, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.gradients.gradients import Expected
from trainer_plugins.gradients.sums import Sums
from trainer_plugins.gradients.taken_gradients import TakenGradients
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.schedule import Schedule
from trainer_plugins.planning.layout import Layout


class ShardedGradients(TakenGradients):
    """Reducing only adds, so a block may be reduced again for a late gradient, or early because another rank asks."""

    def __init__(
        self,
        expected: Expected,
        layout: Layout,
        sums: Sums,
        link: Link,
        schedule: Schedule,
        *,
        wrapped: bool,
        on_complete: Callable[[Tensor], None] | None,
    ) -> None:
        """At level 3, `on_complete` gets a parameter of each block whose gradients have all arrived."""
        super().__init__(expected, layout, sums, wrapped=wrapped)
        self._link, self._schedule, self._on_complete = link, schedule, on_complete
        self._reduce = [schedule.add(partial(self._serve, block)) for block in range(len(layout.blocks))]
        self._waiting: dict[int, Tensor] = {}
        self._arrived = np.zeros(len(self.params), bool)
        self._in_pass = False

    def flush(self) -> None:
        super().flush()
        while self._waiting:  # blocks with a parameter that got no gradient
            self._reduce[min(self._waiting)]()
        self._arrived[:] = self._in_pass = False

    def clear(self, *, set_to_zero: bool) -> None:
        super().clear(set_to_zero=set_to_zero)
        self._waiting.clear()
        self._arrived[:] = False

    def _arrive(self, index: int) -> None:
        super()._arrive(index)
        if not self._in_pass:
            self._in_pass = True
            grads.after_backward(self._end_pass)

    def _end_pass(self) -> None:
        if self._in_pass:
            self._in_pass = False
            if self._on_complete:  # the next pass may still need the weights of those that arrived in this one
                self._arrived[:] = False
            self._schedule.end_pass()

    def _add(self, index: int, values: Tensor) -> None:
        place = self.layout.places[index]
        block = self.layout.blocks[place.block]
        if place.block not in self._waiting:
            self._waiting[place.block] = self._link.zeros(block.size, self.expected.form)
        tensors.view(self._waiting[place.block], place.start, place.length).add_(tensors.flat(values))
        self._arrived[index] = True
        if self._arrived[block.params].all():
            self._arrived[block.params] = False
            if self._on_complete:
                self._on_complete(self.params[index])
            self._reduce[place.block]()

    def _serve(self, number: int, asked: bool) -> None:
        ranks, block = self._schedule.ranks, self.layout.blocks[number]
        values = (
            self._waiting.pop(number) if number in self._waiting else self._link.zeros(block.size, self.expected.form)
        )
        grads.scaled(values, 1 / ranks.count)  # before the sum, which could overflow fp16
        for bucket in self.layout.buckets_of[number]:
            whole = tensors.view(values, bucket.whole.start, bucket.whole.length)
            self.sums.add(bucket.share, ranks.reduce_scatter(whole))
