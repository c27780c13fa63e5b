"""Weights that live in a source, so that a parameter has memory only while its block is fetched."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trainer_plugins.compat import tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.planning.layout import Layout
from trainer_plugins.weights.weights import Pending, Weights, WeightSource


class FetchedWeights(Weights):
    resident = False

    def __init__(self, params: Sequence[Tensor], layout: Layout, source: WeightSource) -> None:
        self.params, self.layout, self._source = params, layout, source
        self._arriving: dict[int, Pending[Tensor]] = {}
        self._present: set[int] = set()

    @property
    def column(self) -> Blocks:
        return self._source.column

    def start(self, block: int) -> None:
        """Starts to fetch the block, unless it is here or on its way."""
        if block not in self._present and block not in self._arriving:
            self._keep_changes(block)
            self._arriving[block] = self._source.fetch(block)

    def wait(self, block: int) -> None:
        """Gives the parameters of a block that was started their memory."""
        if block in self._arriving:
            self._point_at(block, self._arriving.pop(block).wait())
            self._present.add(block)

    def drop(self, block: int) -> None:
        self._present.discard(block)
        for index in self.layout.blocks[block].params:
            tensors.drop_memory(self.params[index])

    @contextmanager
    def whole(self, block: int) -> Iterator[None]:
        self._point_at(block, self._source.fetch_together(block))
        try:
            yield
        finally:
            self._keep_changes(block)

    def show_on_host(self) -> None:
        """Makes every parameter whole, in host memory, until it is next needed. It may be written meanwhile."""
        if not all(tensors.has_memory(param) for param in self.params):
            for block, values in enumerate(self._source.fetch_to_host()):
                self._point_at(block, values)

    def check(self) -> None:
        self._present.clear()
        for block in self.layout.blocks:
            self._keep_changes(block.number)

    def release(self) -> None:
        self.check()
        for block in self.layout.blocks:
            self._point_at(block.number, self._source.fetch_together(block.number))
            self.column.free(block.number)
            for index in block.params:
                tensors.replace_memory(self.params[index], tensors.flat(self.params[index]).clone())

    def _keep_changes(self, block: int) -> None:
        """A parameter that has memory was given its value by other code, or shown to it: that value counts."""
        for index in self.layout.blocks[block].params:
            if tensors.has_memory(param := self.params[index]):
                self._source.write_back(index, tensors.contiguous(param))
                tensors.drop_memory(param)

    def _point_at(self, block: int, values: Tensor) -> None:
        for index in self.layout.blocks[block].params:
            place = self.layout.places[index]
            if not tensors.has_memory(self.params[index]):
                tensors.replace_memory(self.params[index], tensors.view(values, place.start, place.length))
