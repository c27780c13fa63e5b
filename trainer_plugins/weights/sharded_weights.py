"""A lane's weights at level 3: each rank has a share, and a parameter has memory only while its group is resident."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.shard_source import Shards, ShardSource
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Layout
from trainer_plugins.weights.weights import Weights, check_place


class ShardedWeights(Weights):
    def __init__(self, params: Sequence[Tensor], layout: Layout, shards: Shards, link: Link) -> None:
        self.params, self._shards = params, shards
        for param in params:
            check_place(param, on_host=not link.remote)
        self.sources = [ShardSource(shards, params, layout, block, link) for block in layout.blocks]
        self.groups: list[Group] = []  # of the sources, once the weights have left for them

    @property
    def column(self) -> Blocks:
        return self._shards.column

    @contextmanager
    def whole(self, block: int) -> Iterator[None]:
        source, group = self.sources[block], self.groups[block]
        loaded, stays = source.load_together(), group.is_present
        if not stays:
            group.install(loaded)
        del loaded
        try:
            with group.being_updated():
                try:
                    yield
                finally:
                    source.store_together()
        finally:
            if not stays:
                group.evict()
