"""The host as the source of a group: one upload brings all its tensors."""

from collections.abc import Hashable
from itertools import pairwise
from operator import attrgetter

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes
from trainer_plugins.groups import housing, parcels
from trainer_plugins.groups.group import Loaded, Pending, Run, Source
from trainer_plugins.groups.host_copy import HostCopy, follows, padded, starts_of
from trainer_plugins.groups.parcels import Parcel
from trainer_plugins.memory.link import Transfer
from trainer_plugins.memory.reader import Placed

_is_frozen = attrgetter("stop_gradient")


class _Upload(Pending[Loaded]):
    def __init__(self, transfer: Transfer, loaded: Loaded, others: list[tuple[Pending[Tensor], Run]]) -> None:
        self._transfer, self._loaded, self._others = transfer, loaded, others

    def wait(self) -> Loaded:
        self._transfer.precede_compute()
        if not self._others:
            return self._loaded
        try:
            return [*self._loaded, *[(pending.wait(), run) for pending, run in self._others]]
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._transfer.wait()
        for pending, _ in self._others:
            pending.cancel()


class _Shipment:
    """The tensors of a group in runs, each of which comes up in one buffer."""

    def __init__(self, copies: list[HostCopy], *, for_pass: bool) -> None:
        self.homes: list[tuple[Tensor, Run]] = []  # each run with its part of a host buffer
        self.parcels: list[Parcel] = []
        self.runs: list[Run] = []  # of those
        self.has_codes = any(copy.codes for copy in copies)
        self.rounded = [copy.tensor for copy in copies if copy.codes and for_pass]
        # A run is to stop as soon as a file changes, and not when its values are next needed.
        self.files = {file for copy in copies if copy.filed for file in copy.filed.files}
        self._for_pass = for_pass
        breaks = [index for index in range(1, len(copies)) if not self._are_neighbours(*copies[index - 1 : index + 1])]
        for first, last in pairwise([0, *breaks, len(copies)]):
            self._add(copies[first:last], first)

    def _are_neighbours(self, earlier: HostCopy, later: HostCopy) -> bool:
        if self._for_pass and (earlier.codes or later.codes):
            if not (earlier.codes and later.codes and earlier.codes.whole is later.codes.whole):
                return False
            return later.codes.start == earlier.codes.start + padded(earlier.length)
        if earlier.filed and later.filed:
            return bool(self._for_pass and earlier.filed.extent and later.filed.extent) and earlier.dtype == later.dtype
        return follows(earlier, later)

    def _add(self, neighbours: list[HostCopy], index: int) -> None:
        first, starts = neighbours[0], starts_of(neighbours)[:-1]
        stops = [start + copy.length for start, copy in zip(starts, neighbours, strict=True)]
        run = Run(index, starts, stops, [list(copy.shape) for copy in neighbours])
        if self._for_pass and first.codes:
            self.parcels.append(parcels.Coded(first.codes.whole.part(first.codes.start, stops[-1]), first))
        elif self._for_pass and first.filed and first.filed.extent:
            size, extents = dtypes.itemsize(first.dtype), [copy.filed.extent for copy in neighbours if copy.filed]
            parts = [Placed(extent, start * size) for extent, start in zip(extents, starts, strict=True) if extent]
            self.parcels.append(parcels.InFiles(parts, stops[-1], first.dtype, first))
        elif first.filed:
            self.parcels.append(parcels.Computed(first.filed))
        else:
            return self.homes.append((tensors.view(first.buffer, first.start, stops[-1]), run))
        self.runs.append(run)


class HostSource(Source):
    """Values that are no neighbours, as after a change of type, come up in a buffer each."""

    def __init__(self, copies: list[HostCopy]) -> None:
        self.copies, self.tensors = copies, [copy.tensor for copy in copies]
        self._shipments: dict[bool, _Shipment] = {}  # by whether it is for a pass
        for copy in copies:
            copy.on_move = self._shipments.clear
        self.size = sum(copy.size for copy in copies)

    def split_off(self, index: int) -> "HostSource":
        del self.tensors[index]
        copy = self.copies.pop(index)
        self._shipments.clear()
        self.size -= copy.size
        return HostSource([copy])

    def take_back(self, single: "HostSource") -> None:
        (copy,) = single.copies
        index = sum(other.position < copy.position for other in self.copies)
        self.copies.insert(index, copy)
        self.tensors.insert(index, copy.tensor)
        self.size, copy.on_move = self.size + copy.size, self._shipments.clear
        self._shipments.clear()

    def load(self, *, for_pass: bool) -> Pending[Loaded]:
        updating = {copy.update: copy for copy in self.copies if copy.update}
        for copy in updating.values():
            copy.await_update()
        shipment = self._shipments.get(for_pass) or self._shipment(for_pass)
        if not all(map(_is_frozen, shipment.rounded)):
            shipment = self._without_thawed_codes()
        for file in shipment.files:
            file.check()
        link, pairs, loaded = self.copies[0].link, [], []
        for values, run in shipment.homes:
            buffer = tensors.empty(run.stops[-1], values.dtype)
            pairs.append((buffer, values))
            loaded.append((buffer, run))
        sent = parcels.send_all(shipment.parcels, link) if shipment.parcels else []
        transfer = link.upload(pairs, link.mark() if pairs else None)
        for copy in self.copies:
            copy.upload, copy.update = transfer, None
        self.has_codes = shipment.has_codes
        return _Upload(transfer, loaded, list(zip(sent, shipment.runs, strict=True)))

    def edition(self) -> Hashable:
        return tuple([(id(copy), copy.edition) for copy in self.copies])

    def read_ahead(self) -> None:
        for parcel in self._shipment(True).parcels:
            parcel.read_ahead(self.copies[0].link)

    def forget_reading(self) -> None:
        for parcel in self._shipment(True).parcels:
            parcel.forget()

    def is_ready(self) -> bool:
        if (shipment := self._shipments.get(True)) and not all([parcel.is_ready() for parcel in shipment.parcels]):
            return False
        return all([update.done() for update in {copy.update for copy in self.copies} if update])

    def store(self, index: int) -> None:
        housing.store(self.copies[index])
        self.copies[index].was_edited = True
        self.size = sum(copy.size for copy in self.copies)

    def is_rounded(self, index: int) -> bool:
        return self.copies[index].codes is not None

    def refresh(self) -> None:
        tensors.make_contiguous(self.tensors)
        for copy in self.copies:
            if not (copy.filed or copy.codes):  # no step changes those
                copy.link.copy(tensors.flat(copy.tensor), copy.home)

    def read(self, index: int, start: int, length: int) -> Tensor:
        return self.copies[index].elements(start, length)

    def unchanged_bytes(self, index: int) -> np.ndarray:
        return self.copies[index].values().view(np.uint8)

    def present_bytes(self, index: int) -> np.ndarray:
        return self.copies[index].link.host_bytes(self.tensors[index])

    def after_eviction(self) -> None:
        for copy in self.copies:
            if copy.is_on_disk:
                copy.forget_pages()

    def _shipment(self, for_pass: bool) -> _Shipment:
        if for_pass and for_pass not in self._shipments:
            self._shipments[for_pass] = _Shipment(self.copies, for_pass=True)
        elif for_pass not in self._shipments:
            is_alike = not any(copy.codes or copy.filed for copy in self.copies)
            self._shipments[for_pass] = self._shipment(True) if is_alike else _Shipment(self.copies, for_pass=False)
        return self._shipments[for_pass]

    def _without_thawed_codes(self) -> _Shipment:
        """A weight that has been unfrozen is exact again."""
        for copy in self.copies:
            if not copy.tensor.stop_gradient:
                copy.use_codes(None)
        return self._shipment(True)
