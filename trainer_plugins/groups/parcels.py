"""The ways in which one flat buffer of a group gets to the device, other than by a copy of its tensors' homes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import paddle

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes
from trainer_plugins.groups.group import Pending
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.memory import rounded
from trainer_plugins.memory.filed import Filed
from trainer_plugins.memory.files import Extent
from trainer_plugins.memory.link import Link, Transfer
from trainer_plugins.memory.pages import Page
from trainer_plugins.memory.reader import Placed, Reading, reader_of
from trainer_plugins.memory.rounded import Rounded, Stretch


class Parcel(Protocol):
    def send(self, link: Link) -> Pending[Tensor]: ...

    def read_ahead(self, link: Link) -> None:
        """It is expected to be sent soon."""
        return

    def forget(self) -> None:
        """It is not, after all."""
        return

    def is_ready(self) -> bool:
        return True


def send_all(parcels: Sequence[Parcel], link: Link) -> list[Pending[Tensor]]:
    """If one fails, the copies of the others end before their buffers go."""
    sent: list[Pending[Tensor]] = []
    try:
        for parcel in parcels:
            sent.append(parcel.send(link))
    except BaseException:
        for pending in sent:
            pending.cancel()
        raise
    return sent


class _Arriving(NamedTuple):
    buffer: Tensor
    transfer: Transfer | None = None

    def wait(self) -> Tensor:
        if self.transfer:
            self.transfer.precede_compute()
        return self.buffer

    def cancel(self) -> None:
        if self.transfer:
            self.transfer.wait()


class InMemory(Parcel):
    """What is on the device already is not copied."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._length, self._is_on_host = values, tensors.count(values), tensors.on_host(values)

    def send(self, link: Link) -> Pending[Tensor]:
        if not (link.remote and self._is_on_host):
            return _Arriving(self._values)
        buffer = tensors.empty(self._length, self._values.dtype)
        return _Arriving(buffer, link.upload([(buffer, self._values)], link.mark()))


class InPage(Parcel):
    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch

    def send(self, link: Link) -> Pending[Tensor]:
        return _Arriving(self._stretch.in_memory())


class InHome(Parcel):
    """A part of a tensor's home. It is copied even on the CPU, so that only its own views share its memory."""

    def __init__(self, owner: HostCopy, start: int, length: int) -> None:
        self._owner, self._start, self._length = owner, start, length

    def send(self, link: Link) -> Pending[Tensor]:
        values = tensors.view(self._owner.home, self._start, self._length)
        buffer = tensors.empty(self._length, values.dtype)
        self._owner.upload = link.upload([(buffer, values)], link.mark())
        return _Arriving(buffer, self._owner.upload)


class InFiles(Parcel):
    def __init__(self, parts: list[Placed], length: int, dtype: str, owner: HostCopy) -> None:
        self._parts, self._length, self._dtype, self._owner = parts, length, dtype, owner
        self._reading: Reading | None = None

    def read_ahead(self, link: Link) -> None:
        if self._reading is None:
            size = self._length * dtypes.itemsize(self._dtype)
            self._reading = reader_of(link).start(self._parts, size, is_cached=self._owner.is_cached)

    def forget(self) -> None:
        reading, self._reading = self._reading, None
        if reading:
            reading.cancel()

    def is_ready(self) -> bool:
        return self._reading is not None and self._reading.is_done()

    def send(self, link: Link) -> Pending[Tensor]:
        self.read_ahead(link)
        buffer = paddle.empty([self._length], self._dtype)
        reading, self._reading = self._reading, None
        assert reading
        return _Arriving(buffer, reader_of(link).upload(reading, buffer, link))


class Computed(Parcel):
    """It blocks, and pins no memory. It serves code outside the passes, and passes before `housing.arrange`."""

    def __init__(self, values: Filed) -> None:
        self._values = values

    def send(self, link: Link) -> Pending[Tensor]:
        own = self._values
        if own.is_void:
            return _Arriving(tensors.flat(paddle.full(own.shape, float("nan"), own.dtype)))
        values = tensors.of_numbers(own.values().reshape(-1))
        link.copy(buffer := tensors.empty(tensors.count(values), values.dtype), values)
        link.meter.to_device_bytes += tensors.size(values) * link.remote
        return _Arriving(buffer)


class Coded(Parcel):
    """Only codes and scales are prefetched. The weights take their room when they are needed."""

    def __init__(self, part: Rounded, owner: HostCopy) -> None:
        self._bits, self._parcels = part.form.bits, [_of_stretch(part.scales, owner), _of_stretch(part.codes, owner)]

    def read_ahead(self, link: Link) -> None:
        for parcel in self._parcels:
            parcel.read_ahead(link)

    def forget(self) -> None:
        for parcel in self._parcels:
            parcel.forget()

    def is_ready(self) -> bool:
        return self._parcels[0].is_ready() and self._parcels[1].is_ready()

    def send(self, link: Link) -> Pending[Tensor]:
        scales, codes = send_all(self._parcels, link)
        return _Expanding(codes, scales, self._bits)


class _Expanding(NamedTuple):
    codes: Pending[Tensor]
    scales: Pending[Tensor]
    bits: int

    def wait(self) -> Tensor:
        return rounded.expand(self.codes.wait(), self.scales.wait(), self.bits)

    def cancel(self) -> None:
        self.codes.cancel()
        self.scales.cancel()


def _of_stretch(stretch: Stretch, owner: HostCopy) -> Parcel:
    if isinstance(stretch.holder, Extent):
        return InFiles([Placed(stretch.holder, 0)], stretch.length, stretch.dtype, owner)
    return InPage(stretch) if isinstance(stretch.holder, Page) else InMemory(stretch.holder)
