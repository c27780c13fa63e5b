"""Level 3: the ranks as a source of weights. Each keeps its share of every bucket."""

from collections.abc import Sequence
from functools import partial

import paddle

from trainer_plugins.compat import devices, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.gathering import to_host
from trainer_plugins.parallel.schedule import Schedule
from trainer_plugins.planning.layout import Layout
from trainer_plugins.weights.weights import Pending, WeightSource, check_place


class _Arrived(Pending[Tensor]):
    def __init__(self, values: Tensor) -> None:
        self._values = values

    def wait(self) -> Tensor:
        return self._values


class WeightShards(WeightSource):
    """Making it takes the parameters' memory, a block at a time: the model may barely fit."""

    def __init__(self, params: Sequence[Tensor], layout: Layout, link: Link, schedule: Schedule) -> None:
        self._layout, self._link, self._ranks = layout, link, schedule.ranks
        self._ask = [schedule.add(partial(self._serve, block.number)) for block in layout.blocks]
        self._ask_to_host = schedule.add(self._serve_to_host)
        self._answers: list[Tensor] = []
        for param in params:
            check_place(param, on_host=not link.remote)
        self._shares: list[Tensor] = []
        for block in layout.blocks:
            self._shares.append(link.zeros(block.size // layout.ranks, tensors.dtype_name(params[0].dtype)))
            for index in block.params:
                self.write_back(index, tensors.contiguous(params[index]))
                tensors.drop_memory(params[index])
        self.column = Blocks(self._shares)

    def fetch(self, block: int) -> Pending[Tensor]:
        self._ask[block]()
        return _Arrived(self._answers.pop())

    def fetch_together(self, block: int) -> Tensor:
        whole = paddle.empty([self._layout.blocks[block].size], self.column.dtype)
        for bucket in self._layout.buckets_of[block]:
            target = tensors.view(whole, bucket.whole.start, bucket.whole.length)
            self._ranks.all_gather(target, self.column.view(bucket.share))
        return whole

    def fetch_to_host(self) -> list[Tensor]:
        self._ask_to_host()
        blocks, self._answers = self._answers, []
        return blocks

    def write_back(self, param: int, values: Tensor) -> None:
        for span in self._layout.segments[param]:
            share = tensors.view(self._shares[span.block], span.local, span.length)
            self._link.copy(share, tensors.view(values, span.offset, span.length))

    def _serve(self, block: int, asked: bool) -> None:
        whole = self.fetch_together(block)
        if asked:
            self._answers.append(whole)

    def _serve_to_host(self, asked: bool) -> None:
        for block in self._layout.blocks:
            whole = devices.host_zeros(block.size, self.column.dtype) if asked else None
            to_host(self.column, self._layout.buckets_of[block.number], self._ranks, self._link, whole)
            if whole is not None:
                self._answers.append(whole)
