"""Level 2: a block's gradients are reduced as soon as all have arrived, and each rank keeps its share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from trainer_plugins.compat.paddle import devices, grads, tensors
from trainer_plugins.compat.paddle.collectives import Task
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers.fleet import Syncing
from trainer_plugins.gradients.gradients import Expected
from trainer_plugins.gradients.sums import Sums
from trainer_plugins.gradients.taken_gradients import TakenGradients
from trainer_plugins.hooks import backward
from trainer_plugins.memory.in_flight import InFlight
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.values import PlainValues
from trainer_plugins.parallel.fingerprints import Fingerprint, fingerprint, is_multiple
from trainer_plugins.parallel.schedule import Request, Schedule
from trainer_plugins.parallel.sharded_values import ShardedValues
from trainer_plugins.planning.layout import Block, Bucket, Layout, Span


class ShardedGradients(TakenGradients):
    """Reducing only adds, so a block may be reduced again for a late gradient, or early because another rank asks."""

    def __init__(
        self,
        expected: Expected,
        layout: Layout,
        sums: Sums,
        link: Link,
        schedule: Schedule,
        syncing: Syncing,
        *,
        wrapped: bool,
        is_level_3: bool,
    ) -> None:
        super().__init__(expected, layout, sums, link, wrapped=wrapped)
        self._schedule, self._syncing, self._is_level_3 = schedule, syncing, is_level_3
        self._add = self._add_to_block
        self._reduce_job = schedule.add(self._serve)
        names = [f"the gradient of {param.name}" for param in self.params]
        self._values = ShardedValues(PlainValues(sums.column, link), layout, names, link, schedule)
        self._read_early: dict[int, Fingerprint] = {}  # gradients that were shown before the last micro-batch
        self._waiting: dict[int, list[tuple[Span, Tensor]]] = {}  # the gradients that have arrived, by block
        self._arrived = np.zeros(len(self.params), bool)
        self._in_pass, self._under_way = False, InFlight()

    def collect(self) -> np.ndarray:
        self._under_way.finish()
        return super().collect()

    def apply_scale(self) -> None:
        if self.scale.factor != 1:
            self._under_way.finish()
        super().apply_scale()

    def flush(self) -> None:
        super().flush()
        while self._waiting:  # blocks with a parameter that got no gradient
            self._schedule.ask(self._reduce_job(min(self._waiting)))
        self._arrived[:] = self._in_pass = False

    def clear(self, *, set_to_zero: bool) -> None:
        self._under_way.finish()
        super().clear(set_to_zero=set_to_zero)
        self._waiting.clear()
        self._values.edits.clear()
        self._arrived[:] = False

    def has_edits(self) -> bool:
        return self._values.has_edits()

    def commit(self) -> None:
        self.sums.forget_squares()
        for index in self._values.edits:
            self.sums.include([bucket.share for bucket in self.layout.buckets_of[self.layout.places[index].block]])
        self._values.commit()

    @contextmanager
    def _burst(self) -> Iterator[None]:
        with self.sums.burst(), self._under_way.burst():
            yield

    def _read(self, index: int) -> Tensor:
        values = self._values.read_whole(index)
        self._read_early.pop(index, None)
        if self._syncing.is_local:
            self._read_early[index] = fingerprint(tensors.converted(values, self.expected.form))
        return values

    def _changed(self, index: int, values: Tensor | None) -> None:
        before = self._read_early.pop(index, None)
        if before and values is not None and not is_multiple(fingerprint(values), before):
            raise changed_too_early(self.params[index].name)
        super()._changed(index, values)

    def _write(self, index: int, values: Tensor) -> None:
        self._values.edits[index] = values

    def _on_gradient(self, index: int) -> None:
        super()._on_gradient(index)
        if not (self._in_pass or self._released or self._detacher.busy):
            self._in_pass = True
            backward.at_end(self._end_pass)

    def _end_pass(self) -> None:
        if self._in_pass:
            self._in_pass = False
            if self._is_level_3:
                self._arrived[:] = False
            self._schedule.end_pass()

    def _add_to_block(self, place: Span, values: Tensor) -> None:
        block = self.layout.blocks[place.block]
        arrived = self._waiting.setdefault(place.block, [])
        arrived.append((place, values))
        if len(arrived) > len(block.params):  # passes that leave it incomplete must not pile their gradients up
            arrived[:] = [(block.whole, self._joined(block, arrived))]
        self._arrived[place.param] = True
        if self._arrived[block.params].all():
            self._arrived[block.params] = False
            self._schedule.ask(self._reduce_job(place.block))

    def _serve(self, _: Request, number: int) -> None:
        ranks, block = self._schedule.ranks, self.layout.blocks[number]
        values = self._joined(block, self._waiting.pop(number, []))
        grads.scaled(values, 1 / ranks.count)  # before the sum, which could overflow fp16
        started = []
        with devices.stage("reduce gradients"):
            for bucket in self.layout.buckets_of[number]:
                whole = tensors.view(values, bucket.whole.start, bucket.whole.length)
                started.append((bucket, *ranks.start_reduce_scatter(whole)))
        self._under_way.add(block.size, partial(self._keep, started))

    def _joined(self, block: Block, arrived: list[tuple[Span, Tensor]]) -> Tensor:
        """The whole block's gradient, with zeros where none has arrived."""
        by_start = dict(sorted({place.start: values for place, values in arrived}.items()))
        if len(by_start) == len(arrived) == len(block.params) and all(place.param >= 0 for place, _ in arrived):
            return tensors.joined(list(by_start.values()), list(by_start), block.size)
        whole = self._link.zeros(block.size, self.expected.form)
        for place, values in arrived:
            tensors.view(whole, place.start, place.length).add_(tensors.flat(values))
        return whole

    def _keep(self, started: list[tuple[Bucket, Task, Tensor]]) -> None:
        for bucket, task, part in started:
            task.precede_compute()
            self.sums.add(bucket.share, part)


def changed_too_early(name: str) -> RuntimeError:
    return RuntimeError(
        f"The gradient of {name} was changed under no_sync, before the ranks would have averaged it, and from sharding "
        "level 2 on no rank keeps its own. Change it in on_optimizer_begin, or train at level 0 or 1."
    )
