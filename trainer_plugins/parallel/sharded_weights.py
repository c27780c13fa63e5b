"""Level 3: each rank keeps its shares of the weights, and a parameter has memory only while it is gathered."""

from collections.abc import Sequence
from functools import partial

import paddle

from trainer_plugins.buckets import Layout
from trainer_plugins.compat import devices, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.parallel.schedule import Schedule
from trainer_plugins.parallel.shards import to_host
from trainer_plugins.storage.columns import Blocks
from trainer_plugins.storage.link import Link
from trainer_plugins.storage.weights import Weights


class ShardedWeights(Weights):
    column: Blocks

    def __init__(self, params: Sequence[Tensor], layout: Layout, link: Link, schedule: Schedule) -> None:
        super().__init__(params, link)
        self.layout, self._ranks = layout, schedule.ranks
        self._ask = [schedule.add(partial(self.gather, block)) for block in range(len(layout.blocks))]
        self._ask_to_host = schedule.add(self._gather_to_host)
        self._whole: set[int] = set()
        dtype, shares = self.column.dtype, []
        for number, block in enumerate(layout.blocks):  # one at a time: the model may barely fit
            shares.append(link.zeros(block.size // layout.ranks, dtype))
            self._take_shares(number, shares[-1])
        self.column = Blocks(shares)

    def need(self, block: int) -> None:
        if block not in self._whole:
            self._take_shares(block, self.column.buffers[block])
            self._ask[block]()

    def gather(self, block: int, asked: bool = True) -> None:
        """The collective behind `need`."""
        whole = paddle.empty([self.layout.blocks[block].size], self.column.dtype)
        for bucket in self.layout.blocks[block].buckets:
            target = tensors.view(whole, bucket.whole.start, bucket.whole.length)
            self._ranks.all_gather(target, self.column.view(bucket.share))
        if asked:
            self._point_at(block, whole)
            self._whole.add(block)

    def drop(self, block: int, keep_changes: bool = False) -> None:
        self._whole.discard(block)
        if keep_changes:
            self._take_shares(block, self.column.buffers[block])
        for index in self.layout.blocks[block].params:
            tensors.drop_memory(self.params[index])

    def show_on_host(self) -> None:
        """Makes every parameter whole, in host memory, until it is next needed. It may be written meanwhile."""
        if not all(tensors.has_memory(param) for param in self.params):
            self._ask_to_host()

    def check(self) -> None:
        for block in range(len(self.layout.blocks)):
            self.drop(block, keep_changes=True)

    def release(self) -> None:
        self.check()
        for number, block in enumerate(self.layout.blocks):
            self.gather(number)
            self.column.free(number)
            for index in block.params:
                tensors.replace_memory(self.params[index], tensors.flat(self.params[index]).clone())

    def _take_shares(self, block: int, shares: Tensor) -> None:
        """A parameter that has memory was given its value by other code, or shown to it: that value counts."""
        for index in self.layout.blocks[block].params:
            param = self.params[index]
            if tensors.has_memory(param):
                tensors.make_contiguous([param])
                for span in self.layout.segments[index]:
                    share = tensors.view(shares, span.local, span.length)
                    self._link.copy(share, tensors.view(param, span.offset, span.length))
                tensors.drop_memory(param)

    def _gather_to_host(self, asked: bool) -> None:
        for number, block in enumerate(self.layout.blocks):
            whole = devices.host_zeros(block.size, self.column.dtype) if asked else None
            to_host(self.column, block, self._ranks, self._link, whole)
            if whole is not None and number not in self._whole:
                self._point_at(number, whole)

    def _point_at(self, block: int, whole: Tensor) -> None:
        for index in self.layout.blocks[block].params:
            place = self.layout.places[index]
            if not tensors.has_memory(self.params[index]):
                tensors.replace_memory(self.params[index], tensors.view(whole, place.start, place.length))
