"""The host as the source of a group: one upload brings all its tensors."""

from itertools import pairwise

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Loaded, Pending, Run, Source
from trainer_plugins.groups.host_copy import HostCopy, follows
from trainer_plugins.memory.link import Transfer


class _Upload(Pending[Loaded]):
    def __init__(self, transfer: Transfer, loaded: Loaded) -> None:
        self._transfer, self._loaded = transfer, loaded

    def wait(self) -> Loaded:
        self._transfer.precede_compute()
        return self._loaded

    def cancel(self) -> None:
        self._transfer.wait()


class HostSource(Source):
    """Homes that are no neighbours, as after a change of type, come up in a buffer each."""

    def __init__(self, copies: list[HostCopy]) -> None:
        self.copies, self.tensors = copies, [copy.tensor for copy in copies]
        self._runs: list[tuple[Tensor, Run]] = []  # each with its part of a host buffer
        for copy in copies:
            copy.on_move = self._runs.clear
        self.size = sum(copy.size for copy in copies)

    def split_off(self, index: int) -> "HostSource":
        del self.tensors[index]
        copy = self.copies.pop(index)
        self._runs.clear()
        self.size -= copy.size
        return HostSource([copy])

    def take_back(self, single: "HostSource") -> None:
        (copy,) = single.copies
        index = sum(other.buffer is not copy.buffer or other.start < copy.start for other in self.copies)
        self.copies.insert(index, copy)
        self.tensors.insert(index, copy.tensor)
        self.size, copy.on_move = self.size + copy.size, self._runs.clear
        self._runs.clear()

    def load(self) -> Pending[Loaded]:
        updating = {copy.update: copy for copy in self.copies if copy.update}
        for copy in updating.values():
            copy.await_update()
        if not self._runs:
            self._find_runs()
        link, pairs, loaded = self.copies[0].link, [], []
        for values, run in self._runs:
            buffer = tensors.empty(run.stops[-1], values.dtype)
            pairs.append((buffer, values))
            loaded.append((buffer, run))
        transfer = link.upload(pairs, link.mark())
        for copy in self.copies:
            copy.upload, copy.update = transfer, None
        return _Upload(transfer, loaded)

    def is_ready(self) -> bool:
        return all([update.done() for update in {copy.update for copy in self.copies} if update])

    def store(self, index: int) -> None:
        self.copies[index].store()
        self.copies[index].was_edited = True
        self.size = sum(copy.size for copy in self.copies)

    def refresh(self) -> None:
        tensors.make_contiguous(self.tensors)
        for copy in self.copies:
            copy.link.copy(tensors.flat(copy.tensor), copy.home)

    def read(self, index: int, start: int, length: int) -> Tensor:
        return tensors.view(self.copies[index].home, start, length)

    def unchanged_bytes(self, index: int) -> np.ndarray:
        return tensors.as_array(self.copies[index].home).view(np.uint8)

    def present_bytes(self, index: int) -> np.ndarray:
        return self.copies[index].link.host_bytes(self.tensors[index])

    def after_eviction(self) -> None:
        for copy in self.copies:
            if copy.is_on_disk:
                copy.forget_pages()

    def _find_runs(self) -> None:
        copies, runs = self.copies, []
        breaks = [index for index in range(1, len(copies)) if not follows(copies[index - 1], copies[index])]
        for first, last in pairwise([0, *breaks, len(copies)]):
            neighbours, origin = copies[first:last], copies[first].start
            starts = [copy.start - origin for copy in neighbours]
            stops = [copy.start - origin + copy.length for copy in neighbours]
            run = Run(first, starts, stops, [list(copy.shape) for copy in neighbours])
            runs.append((tensors.view(copies[first].buffer, origin, stops[-1]), run))
        self._runs[:] = runs
