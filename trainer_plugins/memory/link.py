"""The link between host and device: host buffers, and copies on a side stream for each direction."""

from collections.abc import Iterable

import paddle

from trainer_plugins.compat import devices, tensors
from trainer_plugins.compat.devices import Event, Stream
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.log import logger
from trainer_plugins.memory.meter import Meter
from trainer_plugins.memory.staging import Staging

Pairs = list[tuple[Tensor, Tensor]]  # target and source


class Transfer:
    """Copies under way. It keeps their tensors alive, and the event they wait for: dropping that may block."""

    def __init__(self, event: Event | None, held: object, meter: Meter) -> None:
        self._event, self._held, self._meter = event, held, meter

    def wait(self) -> None:
        """Blocks the host until the copies have ended."""
        if self._event is not None and self._held is not None:
            with self._meter.waiting():
                self._event.synchronize()
            self._held = None
            self._meter.transfer_ends()

    def precede_compute(self) -> None:
        """Makes the kernels launched from now on wait for the copies."""
        if self._held is not None:
            devices.compute_stream().wait_event(self._event)


class Link:
    def __init__(self, limit: int) -> None:
        self.limit = limit  # the most bytes that one copy moves
        self.remote = devices.kind() != "cpu"  # on the CPU, the host is the device
        self.pinning = devices.can_pin()
        self.meter, self.staging = Meter(), Staging(self.host_zeros)
        self._streams: dict[str, Stream] = {}
        self._latest: dict[str, Transfer] = {}

    def host_zeros(self, length: int, dtype: str) -> Tensor:
        buffer = devices.host_zeros(length, dtype)
        if self.pinning:
            try:
                return devices.pinned(buffer)
            except (MemoryError, OSError, RuntimeError) as error:
                self.pinning = False
                logger.warning("Could not pin host memory; going on unpinned, with slower transfers. %s", error)
        return buffer

    def zeros(self, length: int, dtype: str, *, on_host: bool = False) -> Tensor:
        return self.host_zeros(length, dtype) if on_host or not self.remote else paddle.zeros([length], dtype)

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

    def to_device(self, tensor: Tensor) -> Tensor:
        if not (self.remote and tensors.on_host(tensor)):
            return tensor
        result = paddle.empty(tensor.shape, tensor.dtype)
        self.copy(result, tensor)
        return result

    def mark(self) -> Event | None:
        """An event after every kernel launched so far."""
        return devices.compute_stream().record_event() if self.remote else None

    def download(self, pairs: Pairs, after: Event | None) -> Transfer:
        return self._start("down", pairs, after)

    def upload(self, pairs: Pairs, after: Event | None) -> Transfer:
        return self._start("up", pairs, after)

    def drain(self) -> None:
        """Waits for every copy."""
        wait_for(self._latest.values())

    def _start(self, direction: str, pairs: Pairs, after: Event | None) -> Transfer:
        if not pairs:
            return Transfer(None, None, self.meter)
        if direction not in self._streams:
            self._streams[direction] = devices.new_stream()
        stream = self._streams[direction]
        stream.wait_event(after)
        self.meter.transfer_begins()
        size = sum(tensors.count(source) * source.element_size() for _, source in pairs)
        if direction == "up":
            self.meter.to_device_bytes += size
        else:
            self.meter.to_host_bytes += size
        with devices.on_stream(stream):
            for target, source in pairs:
                tensors.copy(target, source, self.limit, blocking=False)
        self._latest[direction] = Transfer(stream.record_event(), (pairs, after), self.meter)
        return self._latest[direction]


def wait_for(transfers: Iterable[Transfer]) -> None:
    for transfer in transfers:
        transfer.wait()
