"""Level 3: the ranks as a source of weights. Each keeps its share of every bucket."""

from collections.abc import Callable, Sequence

import paddle

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.collectives import Task
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Pending
from trainer_plugins.groups.shard_source import Shards
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.values import PlainValues
from trainer_plugins.parallel.schedule import Request, Schedule
from trainer_plugins.parallel.sharded_values import ShardedValues
from trainer_plugins.planning.layout import Layout


class _Gathering(Pending[Tensor]):
    """The schedule starts it, which in a batch of requests is a moment after it has been asked for."""

    def __init__(self, arrived: Callable[[Tensor], None]) -> None:
        self._arrived = arrived

    def start(self, whole: Tensor, tasks: list[Task]) -> None:
        self._whole, self._tasks = whole, tasks

    def wait(self) -> Tensor:
        self.cancel()
        self._arrived(self._whole)
        return self._whole

    def cancel(self) -> None:
        for task in self._tasks:
            task.precede_compute()


class WeightShards(Shards):
    def __init__(self, names: Sequence[str], column: Blocks, layout: Layout, link: Link, schedule: Schedule) -> None:
        self._layout, self._link, self._schedule = layout, link, schedule
        self.column = column
        self.values = ShardedValues(PlainValues(column, link), layout, names, link, schedule)
        self._gather_job = schedule.add(self._serve)
        self._asked: dict[int, _Gathering] = {}

    def gather(self, block: int) -> Pending[Tensor]:
        gathering = self._asked[block] = _Gathering(lambda whole: self._show_edits(block, whole))
        self._schedule.ask(self._gather_job(block))
        return gathering

    def gather_together(self, block: int) -> Tensor:
        whole = self._gather(block)
        self._show_edits(block, whole)
        return whole

    def read(self, param: int, start: int, length: int) -> Tensor:
        return self.values.read(param, start, length)

    def write_back(self, param: int, values: Tensor) -> None:
        self.values.edits[param] = self._link.host_copy(values)

    def store(self, param: int, values: Tensor) -> None:
        block = self._layout.blocks[self._layout.places[param].block]
        if tensors.count(self.column.buffers[block.number]) < (length := block.size // self._layout.ranks):
            self.column.put(block.number, self._link.zeros(length, self.column.dtype))
        self.values.store(param, values)

    def _serve(self, request: Request, block: int) -> None:
        if request.own:
            self._asked.pop(block).start(*self._start(block))
        else:
            self._gather(block)

    def _gather(self, block: int) -> Tensor:
        whole, tasks = self._start(block)
        for task in tasks:
            task.precede_compute()
        return whole

    def _start(self, block: int) -> tuple[Tensor, list[Task]]:
        whole, tasks = paddle.empty([self._layout.blocks[block].size], self.column.dtype), []
        shares = self.column
        if shares.on_host and self._link.remote:
            source = self.column.buffers[block]
            shares = Blocks([paddle.empty(source.shape, source.dtype)])
            self._link.upload([(shares.buffers[0], source)], self._link.mark()).precede_compute()
        for bucket in self._layout.buckets_of[block]:
            share = shares.view(bucket.share if shares is self.column else bucket.share._replace(block=0))
            target = tensors.view(whole, bucket.whole.start, bucket.whole.length)
            tasks.append(self._schedule.ranks.start_all_gather(target, share))
        return whole, tasks

    def _show_edits(self, block: int, whole: Tensor) -> None:
        for param in self._layout.blocks[block].params if self.values.edits else ():
            if (edit := self.values.edits.get(param)) is not None:
                place = self._layout.places[param]
                self._link.copy(tensors.view(whole, place.start, place.length), edit)
