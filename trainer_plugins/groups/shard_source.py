"""The ranks as the source of a group: at level 3, each block of a lane's layout is one group."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Loaded, Pending, Run, Source
from trainer_plugins.hooks import absence, interception
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Block, Layout


class Shards(Protocol):
    """A lane's weights, of which each rank has a share. Blocks and parameters go by their number in the lane."""

    column: Blocks  # what this rank stores of them

    def gather(self, block: int) -> Pending[Tensor]:
        """Starts to bring the whole block to the device."""

    def gather_together(self, block: int) -> Tensor:
        """The same at once, where all ranks are known to want it."""

    def read(self, param: int, start: int, length: int) -> Tensor:
        """Elements of a parameter, in host memory."""

    def write_back(self, param: int, values: Tensor) -> None:
        """Keeps what other code has made of a parameter."""

    def store(self, param: int, values: Tensor) -> None:
        """The same at once, where all ranks are known to have these values."""


class _Gathered(Pending[Loaded]):
    def __init__(self, gathering: Pending[Tensor], run: Run) -> None:
        self._gathering, self._run = gathering, run

    def wait(self) -> Loaded:
        return [(self._gathering.wait(), self._run)]

    def cancel(self) -> None:
        self._gathering.cancel()


class ShardSource(Source):
    def __init__(self, shards: Shards, params: Sequence[Tensor], layout: Layout, block: Block, link: Link) -> None:
        self.tensors = [params[number] for number in block.params]
        self.size = block.size * self.tensors[0].element_size()
        self._shards, self._block, self._link = shards, block, link
        self._forms = list(map(tensors.form, self.tensors))
        places = [layout.places[number] for number in block.params]
        starts, stops = [place.start for place in places], [place.start + place.length for place in places]
        self._run = Run(0, starts, stops, [list(tensors.own_shape(tensor)) for tensor in self.tensors])

    def load(self, *, for_pass: bool) -> Pending[Loaded]:
        return _Gathered(self._shards.gather(self._block.number), self._run)

    def load_together(self) -> Loaded:
        """All ranks call it."""
        return [(self._shards.gather_together(self._block.number), self._run)]

    def store(self, index: int) -> None:
        tensors.check_form(self.tensors[index], self._forms[index])
        self._shards.write_back(self._block.params[index], tensors.contiguous(self.tensors[index]))

    def store_together(self) -> None:
        """Keeps this rank's share of values that all ranks are known to have, on the device or in another source."""
        for number, tensor in zip(self._block.params, self.tensors, strict=True):
            elsewhere = interception.read(tensor, 0, tensors.count(tensor)) if absence.is_absent(tensor) else None
            self._shards.store(number, tensors.contiguous(tensor) if elsewhere is None else elsewhere)

    def refresh(self) -> None:
        whole = self._shards.gather(self._block.number).wait()
        tensors.make_contiguous(self.tensors)
        for tensor, start, stop in zip(self.tensors, self._run.starts, self._run.stops, strict=True):
            self._link.copy(tensors.flat(tensor), tensors.view(whole, start, stop - start))

    def read(self, index: int, start: int, length: int) -> Tensor:
        return self._shards.read(self._block.params[index], start, length)

    def unchanged_bytes(self, index: int) -> np.ndarray:
        return self.present_bytes(index)

    def present_bytes(self, index: int) -> np.ndarray:
        return self._link.host_bytes(self.tensors[index])

    def unshard(self, *, keeps_memory: bool) -> None:
        """Gives the parameters their values for good, as views of one buffer. All ranks call it."""
        whole = self._shards.gather_together(self._block.number)
        if not keeps_memory:
            tensors.point_at(self.tensors, whole, *self._run[1:])
        self._shards.column.free(self._block.number)
