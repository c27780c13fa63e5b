"""The current device: its kind and its memory."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import paddle
from paddle.profiler.utils import RecordEvent, in_profiler_mode

from trainer_plugins import dtypes
from trainer_plugins.compat import native, references, tensors
from trainer_plugins.compat.tensors import Tensor

_earlier_peak = 0


def kind() -> str:
    """For example "cpu", "gpu" or "npu"."""
    return paddle.get_device().split(":")[0]


@contextmanager
def using(device: str) -> Iterator[None]:
    before = paddle.get_device()
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(before)


def host_zeros(length: int, dtype: str) -> Tensor:
    """Pageable memory. NumPy asks for huge pages, and a page costs nothing until it is written."""
    size = length * dtypes.itemsize(dtype)
    raw = np.zeros(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64  # a vector that straddles two cache lines costs two accesses
    return tensors.from_array(raw[skip : skip + size].view(dtypes.stored(dtype)))


def reads_host_scalars() -> bool:
    """Whether Adam's operator is known to take its powers from host memory with no copy."""
    return kind() in ("cpu", "gpu", "xpu")


def live_bytes() -> int:
    """What tensors take on the device."""
    return _statistic(paddle.base.core.device_memory_stat_current_value)


def peak_bytes() -> int:
    return max(_earlier_peak, recent_peak_bytes())


def recent_peak_bytes() -> int:
    """Since `restart_peak`."""
    return _statistic(paddle.base.core.device_memory_stat_peak_value)


def restart_peak() -> None:
    """Paddle 2.6 cannot, and then the peak is that of the process."""
    global _earlier_peak
    _earlier_peak = peak_bytes()
    if restart := getattr(paddle.base.core, "device_memory_stat_reset_peak_value", None):
        _statistic(restart)


def free_cache() -> None:
    """Gives the device back what Paddle's allocator holds and no tensor uses."""
    getattr(paddle.device, "empty_cache", paddle.device.cuda.empty_cache)()


def _statistic(read: Callable[[str, int], int], name: str = "Allocated") -> int:
    return 0 if kind() == "cpu" else read(name, int(paddle.get_device().split(":")[1]))


def reserved_bytes() -> int:
    """What Paddle's allocator has taken from the device, for tensors and for its cache."""
    return _statistic(paddle.base.core.device_memory_stat_current_value, "Reserved")


def capacity() -> int:
    """The most that this process could have on the device."""
    if kind() == "gpu":
        return paddle.base.core.gpu_memory_available() + reserved_bytes()
    if kind() == "xpu":
        return paddle.device.xpu.memory_total() - paddle.device.xpu.memory_used() + reserved_bytes()
    place, total, free = paddle.base.core.Place(), ctypes.c_size_t(), ctypes.c_size_t()
    place.set_place(paddle.base.framework._current_expected_place())
    ask = native.function(native.MEMORY_OF_CUSTOM_DEVICE, 3)
    ask(references.native(place), ctypes.byref(total), ctypes.byref(free))
    return min(total.value, free.value + reserved_bytes())


def stage(name: str) -> AbstractContextManager[object]:
    """A named range in Paddle's profiler."""
    return RecordEvent(f"trainer_plugins: {name}") if in_profiler_mode() else nullcontext()
