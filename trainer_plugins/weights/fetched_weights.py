"""Weights that live in a source, so that a parameter has memory only while its block is fetched."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from trainer_plugins.compat import absence, interception, references, tensors
from trainer_plugins.compat.interception import Effect, ValueKeeper
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.edits import Edits
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Layout
from trainer_plugins.weights.weights import Pending, Weights, WeightSource, check_form, check_place


@dataclass
class _Present:
    buffer: Tensor
    owners: int  # of its memory, when no other code has a view of it
    edits: dict[int, Edits]  # by parameter


class FetchedWeights(Weights):
    resident = False

    def __init__(self, params: Sequence[Tensor], layout: Layout, source: WeightSource, link: Link) -> None:
        self.params, self.layout, self.source, self._link = params, layout, source, link
        self._forms = [tensors.form(param) for param in params]
        self._arriving: dict[int, Pending[Tensor]] = {}
        self._present: dict[int, _Present] = {}
        self._is_kept = False
        for param in params:
            check_place(param, on_host=not link.remote)

    @property
    def column(self) -> Blocks:
        return self.source.column

    def hand_over(self, keeper: ValueKeeper) -> None:
        """Moves the weights to the source. From now on `keeper` hears of all code that touches them."""
        self._is_kept = True
        for index, param in enumerate(self.params):
            self.source.store(index, tensors.contiguous(param))
            interception.keep_values(param, keeper)
            absence.make_absent(param)

    def has(self, block: int) -> bool:
        return block in self._present

    def present_blocks(self) -> list[int]:
        return sorted(self._present)

    def start(self, block: int) -> None:
        """Starts to fetch the block, unless it is here or on its way."""
        if block not in self._present and block not in self._arriving:
            self._keep_new_memory(block)
            self._arriving[block] = self.source.fetch(block)

    def wait(self, block: int) -> None:
        """Gives the parameters of a block that was started their memory."""
        if block in self._arriving:
            self._point_at(block, self._arriving.pop(block).wait())

    def expect(self, index: int, effect: Effect) -> None:
        """A method of a present parameter is about to run."""
        self._present[self.layout.places[index].block].edits[index].expect(effect)

    def take_home(self, index: int) -> None:
        """A method that writes may have given a present parameter other memory, which its views would miss."""
        param, home = self.params[index], self._home(index)
        check_form(param, self._forms[index])
        if Tensor.data_ptr(param) != home.data_ptr():
            self._link.copy(home, tensors.contiguous(param))
            tensors.replace_memory(param, home)

    def is_viewed(self, block: int) -> bool:
        """Whether other code, or a gradient graph, has a view of a present block."""
        present = self._present[block]
        return references.owners_of_memory(present.buffer) > present.owners

    def drop(self, block: int) -> None:
        self._keep_edits(block)
        self._forget(block)

    def refresh(self) -> None:
        """Brings the blocks that have stayed present through a step up to date, in place."""
        for block, present in sorted(self._present.items()):
            self._link.copy(present.buffer, self.source.fetch(block).wait())
            present.edits = {index: edits.renewed() for index, edits in present.edits.items()}

    @contextmanager
    def whole(self, block: int) -> Iterator[None]:
        values, stays = self.source.fetch_together(block), block in self._present
        if not stays:
            self._point_at(block, values)
        try:
            yield
        finally:
            for index in self.layout.blocks[block].params:
                self.source.store(index, tensors.contiguous(self.params[index]))
            if not stays:
                self._forget(block)

    def keep_changes(self) -> None:
        """Hands the source all that other code has made of the parameters."""
        for block in self.layout.blocks:
            if block.number in self._present:
                self._keep_edits(block.number)
            else:
                self._keep_new_memory(block.number)

    def release(self) -> None:
        if not self._is_kept:
            return
        self.keep_changes()
        for block in self.layout.blocks:
            self._point_at(block.number, self.source.fetch_together(block.number))
            self.column.free(block.number)
            for param in (self.params[index] for index in block.params):
                interception.keep_values(param, None)
                tensors.replace_memory(param, tensors.flat(param).clone())
            del self._present[block.number]

    def _keep_edits(self, block: int) -> None:
        edits = self._present[block].edits
        for index in edits:
            if edits[index].found():
                self.take_home(index)
                self.source.write_back(index, self._home(index))
                edits[index] = edits[index].renewed()

    def _keep_new_memory(self, block: int) -> None:
        """An initializer gives an absent parameter its value without asking."""
        for index in self.layout.blocks[block].params:
            if not absence.is_absent(param := self.params[index]):
                check_form(param, self._forms[index])
                self.source.write_back(index, tensors.contiguous(param))
                absence.make_absent(param)

    def _forget(self, block: int) -> None:
        for index in self._present.pop(block).edits:
            absence.make_absent(self.params[index])

    def _home(self, index: int) -> Tensor:
        place = self.layout.places[index]
        return tensors.view(self._present[place.block].buffer, place.start, place.length)

    def _point_at(self, block: int, values: Tensor) -> None:
        present = self._present[block] = _Present(values, 0, {})
        for index in self.layout.blocks[block].params:
            tensors.replace_memory(self.params[index], self._home(index))
            present.edits[index] = Edits(self.params[index], self._link)
        present.owners = references.owners_of_memory(values)
