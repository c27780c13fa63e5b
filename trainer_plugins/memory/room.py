"""Whether the device has room for something that could also wait, or stay on the host.

Trying is no way to find out: under CUDA, an allocation that fails retries for 10 s before it raises. So this asks.
Paddle's allocator serves a request from its cache if one piece there is large enough, and otherwise from the device.
The device says how much it has left, which is certain. The cache says only its total, and nothing of its pieces.
"""

from trainer_plugins.compat.paddle import devices
from trainer_plugins.foundation import host_limits
from trainer_plugins.memory import pressure

_HOST_SHARE = 0.8
_PADDING = 1024  # more than the allocator adds to a request


def make(size: int) -> bool:
    """Whether `size` bytes are certain to fit. It may empty the cache, which waits for the device: not for a pass."""
    if not _device_has(size):
        devices.free_cache()
    return _device_has(size)


def for_passes(limit: int | None) -> int:
    """What is left where the passes run, or would give way to them. `limit` is what the job may use of the device."""
    if devices.kind() == "cpu":
        return on_host()
    return max(0, min(devices.capacity(), limit or devices.capacity()) - devices.live_bytes() + pressure.spare_bytes())


def on_host() -> int:
    """What this rank may still take."""
    return int(_HOST_SHARE * host_limits.memory().available) // host_limits.local_ranks()


class Room:
    """For work ahead of need, in a pass. There the cache has often taken the whole device, so it has to count.

    It counts if it holds the request twice over. Should its pieces all be too small even so, what it then holds counts
    as lost, twice over too. So each such failure doubles the bar, and a run cannot pay for it layer after layer.
    """

    def __init__(self) -> None:
        self._lost = 0

    def has(self, size: int) -> bool:
        """It never waits. The cache is asked first, because asking the device takes far longer."""
        return devices.kind() == "cpu" or devices.cached_bytes() >= 2 * (size + self._lost) or _device_has(size)

    def was_wrong(self) -> None:
        """An allocation that `has` allowed has failed."""
        self._lost = max(self._lost, devices.cached_bytes())


def _device_has(size: int) -> bool:
    return devices.kind() == "cpu" or size + _PADDING <= devices.allocatable_bytes()
