"""Weights that live in a source, so that a parameter has memory only while its block is fetched."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from trainer_plugins.compat import absence, interception, references, tensors
from trainer_plugins.compat.interception import Effect
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.edits import Edits
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Block, Layout
from trainer_plugins.weights.fetched import Fetched
from trainer_plugins.weights.weights import Pending, Weights, WeightSource, check_form, check_place


class FetchedBlock(Fetched):
    def __init__(self, block: Block, weights: "FetchedWeights", link: Link) -> None:
        self.params = [weights.params[index] for index in block.params]
        self.size, self.is_present = block.size * self.params[0].element_size(), False
        self._number, self._source, self._link = block.number, weights.source, link
        self._places = {id(weights.params[index]): weights.layout.places[index] for index in block.params}
        self._forms = {id(param): tensors.form(param) for param in self.params}
        self._arriving: Pending[Tensor] | None = None
        self._buffer: Tensor | None = None
        self._owners = 0  # of the buffer's memory, when no other code has a view of it
        self._edits: dict[int, Edits] = {}

    def start(self) -> None:
        self._arriving = self._source.fetch(self._number)

    def wait(self) -> None:
        arriving, self._arriving = self._arriving, None
        assert arriving
        self._keep_new_memory()
        self._point_at(arriving.wait())

    def cancel(self) -> None:
        arriving, self._arriving = self._arriving, None
        assert arriving
        arriving.cancel()

    def drop(self) -> None:
        self._keep_edits()
        self._forget()

    def is_viewed(self) -> bool:
        return references.owners_of_memory(self._buffer) > self._owners

    def expect(self, param: Tensor, effect: Effect) -> None:
        self._edits[id(param)].expect(effect)

    def after_write(self, param: Tensor) -> None:
        home = self._home(param)
        check_form(param, self._forms[id(param)])
        if Tensor.data_ptr(param) != home.data_ptr():
            self._link.copy(home, tensors.contiguous(param))
            tensors.replace_memory(param, home)

    def read(self, param: Tensor, start: int, length: int) -> Tensor:
        return self._source.read(self._places[id(param)].param, start, length)

    def keep_changes(self) -> None:
        self._keep_edits() if self.is_present else self._keep_new_memory()

    def refresh(self) -> None:
        self._link.copy(self._buffer, self._source.fetch(self._number).wait())
        self._edits = {identity: edits.renewed() for identity, edits in self._edits.items()}

    def store(self) -> None:
        """Hands the source values that all ranks are known to have."""
        for param in self.params:
            values = interception.read(param, 0, tensors.count(param)) if absence.is_absent(param) else None
            self._source.store(self._places[id(param)].param, tensors.contiguous(param) if values is None else values)

    @contextmanager
    def whole(self) -> Iterator[None]:
        values, stays = self._source.fetch_together(self._number), self.is_present
        if not stays:
            self._point_at(values)
        try:
            yield
        finally:
            self.store()
            if not stays:
                self._forget()

    def leave(self) -> None:
        """Gives the parameters their values for good, as views of one buffer. All ranks call it."""
        self._point_at(self._source.fetch_together(self._number))
        self._source.column.free(self._number)
        self._buffer, self._edits = None, {}

    def _keep_edits(self) -> None:
        for param in self.params:
            if (edits := self._edits[id(param)]).found():
                self.after_write(param)
                self._source.write_back(self._places[id(param)].param, self._home(param))
                self._edits[id(param)] = edits.renewed()

    def _keep_new_memory(self) -> None:
        """An initializer gives an absent parameter its value without asking."""
        for param in self.params:
            if not absence.is_absent(param):
                check_form(param, self._forms[id(param)])
                self._source.write_back(self._places[id(param)].param, tensors.contiguous(param))
                absence.make_absent(param)

    def _forget(self) -> None:
        self.is_present, self._buffer, self._edits = False, None, {}
        for param in self.params:
            absence.make_absent(param)

    def _home(self, param: Tensor) -> Tensor:
        place = self._places[id(param)]
        return tensors.view(self._buffer, place.start, place.length)

    def _point_at(self, values: Tensor) -> None:
        self.is_present, self._buffer = True, values
        for param in self.params:
            tensors.replace_memory(param, values, self._places[id(param)].start)
            self._edits[id(param)] = Edits(param, self._link)
        self._owners = references.owners_of_memory(values)


class FetchedWeights(Weights):
    def __init__(self, params: Sequence[Tensor], layout: Layout, source: WeightSource, link: Link) -> None:
        self.params, self.layout, self.source = params, layout, source
        for param in params:
            check_place(param, on_host=not link.remote)
        self.blocks = [FetchedBlock(block, self, link) for block in layout.blocks]

    @property
    def column(self) -> Blocks:
        return self.source.column

    def whole(self, block: int) -> AbstractContextManager[None]:
        return self.blocks[block].whole()
