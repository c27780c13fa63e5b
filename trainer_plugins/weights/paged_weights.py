"""A lane's weights on the device, in pages that can give way. Each block is a group: see `groups/page_source.py`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.page_source import PageSource
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.pages import PagedBlocks, Pager
from trainer_plugins.memory.pressure import Cost
from trainer_plugins.planning.layout import Layout
from trainer_plugins.weights.weights import Weights, check_place


class PagedWeights(Weights):
    def __init__(self, params: Sequence[Tensor], layout: Layout, dtype: str, pager: Pager, link: Link) -> None:
        for param in params:
            check_place(param, on_host=False)
        self.params, self._layout, self._link = params, layout, link
        self._column = PagedBlocks(pager, layout.lengths(whole=True), dtype, Cost.WEIGHTS, whole=True)
        self.groups: list[Group] = []  # of the sources, once the weights have left for them
        self._sources: list[PageSource] = []

    @property
    def column(self) -> PagedBlocks:
        return self._column

    def sources(self) -> Iterator[PageSource]:
        """One at a time, so that the weights never exist twice."""
        for block, page in zip(self._layout.blocks, self._column.pages, strict=True):
            assert page
            values, places = [self.params[n] for n in block.params], [self._layout.places[n] for n in block.params]
            self._sources.append(PageSource(page, values, places, self._link))
            yield self._sources[-1]

    def edited(self) -> set[int]:
        """Those that other code has changed since the last call."""
        found = set()
        for block, source in zip(self._layout.blocks, self._sources, strict=True):
            while source.edited:
                found.add(int(block.params[source.edited.pop()]))
        return found

    @contextmanager
    def whole(self, block: int) -> Iterator[None]:
        group, source = self.groups[block], self._sources[block]
        with group.being_updated():
            group.bring()
            edited = set(source.edited)
            try:
                yield
            finally:
                for index in range(len(source.tensors)):
                    source.store(index)
                source.edited = edited
