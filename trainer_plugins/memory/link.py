"""The link between host and device: host buffers, and copies on a side stream for each direction."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import paddle

from trainer_plugins.compat.paddle import devices, streams, tensors
from trainer_plugins.compat.paddle.streams import Event, Mark, Stream
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.meter import Meter
from trainer_plugins.memory.relay import Relay
from trainer_plugins.memory.staging import Staging
from trainer_plugins.memory.worker import Worker

Pairs = list[tuple[Tensor, Tensor]]  # target and source, both contiguous


class Transfer:
    """Copies under way. It keeps their tensors alive until one of the two waits."""

    def __init__(self, end: Mark | None, held: object, meter: Meter) -> None:
        self._end, self._held, self._meter = end, held, meter

    @property
    def end(self) -> Mark | None:
        """None if there is nothing left to wait for."""
        return self._end

    def wait(self) -> None:
        """Blocks the host until the copies have ended."""
        if self._end is not None:
            with self._meter.waiting():
                self.watch()
            self._let_go()
            self._end = None

    def precede_compute(self) -> None:
        """Makes the kernels launched from now on wait for the copies. The caller keeps the host's side alive."""
        if self._end is not None and self._held is not None:
            streams.compute_stream().wait_event(self._end.event)
            self._let_go()

    def has_ended(self) -> bool:
        return self._end is None or bool(self._end.event.query())

    def watch(self) -> None:
        """Blocks a worker until the copies have ended."""
        if end := self._end:
            streams.wait_for(end.event)

    def _let_go(self) -> None:
        if self._held is not None:
            self._held = None
            self._meter.transfer_ends()


class Link:
    def __init__(self, limit: int) -> None:
        self.limit = limit  # the most bytes that one copy moves
        self.remote = devices.kind() != "cpu"  # on the CPU, the host is the device
        self.meter, self.staging, self.worker = Meter(), Staging(), Worker()
        self._streams: dict[str, Stream] = {}
        self._latest: dict[str, Transfer] = {}
        self._events: list[Event] = []

    def zeros(self, length: int, dtype: str) -> Tensor:
        """On the device."""
        return paddle.zeros([length], dtype) if self.remote else devices.host_zeros(length, dtype)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copies between any two places. Whoever reads the target next, host or kernel, sees the copy."""
        tensors.copy(target, source, self.limit, blocking=tensors.on_host(target) or tensors.on_host(source))

    def to_host(self, tensor: Tensor) -> Tensor:
        """The tensor itself if it is on the host, or else a copy."""
        return tensor if tensors.on_host(tensor) else self.host_copy(tensor)

    def host_copy(self, tensor: Tensor) -> Tensor:
        length = tensors.count(tensor)
        result = tensors.view(devices.host_zeros(length, tensors.dtype_name(tensor.dtype)), 0, length, tensor.shape)
        self.copy(result, tensor)
        return result

    def host_bytes(self, tensor: Tensor) -> np.ndarray:
        """A copy of any tensor's values, to compare."""
        return tensors.as_array(self.host_copy(tensors.contiguous(tensor))).view(np.uint8)

    def to_device(self, tensor: Tensor) -> Tensor:
        if not (self.remote and tensors.on_host(tensor)):
            return tensor
        result = paddle.empty(tensor.shape, tensor.dtype)
        self.copy(result, tensor)
        return result

    def mark(self) -> Mark | None:
        """The point after every kernel launched so far."""
        return Mark(streams.compute_stream(), self._events) if self.remote else None

    def download(self, pairs: Pairs, after: Mark | None) -> Transfer:
        return self._start("down", pairs, after)

    def upload(self, pairs: Pairs, after: Mark | None, *, fleeting: bool = False) -> Transfer:
        """Pageable sources pass through pinned memory. So do `fleeting` ones, which the caller need not keep alive."""
        return self._start("up", pairs, after, fleeting)

    def drain(self) -> None:
        """Waits for every copy."""
        wait_for(self._latest.values())

    @cached_property
    def _relay(self) -> Relay:
        return Relay(max(1, self.limit), self._streams["up"], self._events, self.meter)

    @cached_property
    def _can_pin(self) -> bool:
        return host_memory.pins() is not None

    def _start(self, direction: str, pairs: Pairs, after: Mark | None, fleeting: bool = False) -> Transfer:
        if not pairs or after is None:
            for target, source in pairs:
                self.copy(target, source)
            return Transfer(None, None, self.meter)
        if direction not in self._streams:
            self._streams[direction] = Stream()
        stream = self._streams[direction]
        stream.wait_event(after.event)
        self.meter.transfer_begins()
        for target, source in pairs:
            if target.is_dist() or source.is_dist():
                target, source = tensors.local(target), tensors.local(source)
            size = tensors.size(source)
            if size != tensors.size(target):
                raise ValueError(f"Cannot copy {size} bytes into {tensors.size(target)}.")
            if direction == "up" and (
                fleeting or (self._can_pin and host_memory.is_pageable(source) and self._relay.is_pinned)
            ):
                self._relay.upload(target, source, size)
            else:
                streams.copy(target, source, size, max(1, self.limit), stream)
            if direction == "up":
                self.meter.to_device_bytes += size
            else:
                self.meter.to_host_bytes += size
        self._latest[direction] = Transfer(Mark(stream, self._events), pairs, self.meter)
        return self._latest[direction]


def wait_for(transfers: Iterable[Transfer]) -> None:
    for transfer in transfers:
        transfer.wait()
