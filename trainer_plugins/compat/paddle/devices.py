"""The current device: its kind and its memory."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial

import numpy as np
import paddle
from paddle.base.framework import _current_expected_place_
from paddle.profiler.utils import RecordEvent, in_profiler_mode

from trainer_plugins.compat.native import idle_chunks, references, symbols
from trainer_plugins.compat.native.allocations import Tap
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes, pools
from trainer_plugins.foundation.log import logger

_CUDA_KEEPS = 32 << 20  # of what it calls free: it allocates in pages of 2 MiB, and needs a few for itself
_taps: dict[str, Tap | None] = {}  # by device
_thread = threading.local()


def kind() -> str:
    """For example "cpu", "gpu" or "npu"."""
    return _named(str(_current_expected_place_()))[0]


@cache
def _named(place: str) -> tuple[str, int]:
    """Of the current place. `paddle.get_device` takes several times as long as this look-up."""
    name, _, index = paddle.get_device().partition(":")
    return name, int(index or 0)


def number() -> int:
    """Among the devices of its kind, which is not the CPU."""
    return _named(str(_current_expected_place_()))[1]


@contextmanager
def using(device: str) -> Iterator[None]:
    before = paddle.get_device()
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(before)


def _select(device: str) -> None:
    """For this thread alone, where `paddle.set_device` holds for the process."""
    if device == "cpu" or device == getattr(_thread, "device", None):
        return
    name, index = device.split(":")
    if function := {"gpu": symbols.SELECT_GPU, "xpu": symbols.SELECT_XPU}.get(name):
        symbols.call(function, int(index))
    else:
        place = _custom_place(device)
        symbols.call(symbols.SELECT_CUSTOM_DEVICE, references.native(place))
    _thread.device = device


pools.selectors.append(lambda: partial(_select, paddle.get_device()))


def _custom_place(device: str) -> object:
    name, index = device.split(":")
    place = paddle.base.core.Place()
    place.set_place(paddle.CustomPlace(name, int(index)))
    return place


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


def host_tensor_bytes() -> tuple[int, int]:
    """What Paddle's own tensors take of the host now, and the most that they have."""
    core = paddle.base.core
    return core.host_memory_stat_current_value("Allocated", 0), core.host_memory_stat_peak_value("Allocated", 0)


def peak_bytes() -> int:
    return _statistic(paddle.base.core.device_memory_stat_peak_value)


def tap() -> Tap | None:
    """That of the current device, which the first call puts in place. The CPU has none."""
    if (device := paddle.get_device()) not in _taps:
        try:
            _taps[device] = None if kind() == "cpu" else Tap()
        except RuntimeError as error:
            _taps[device] = None
            logger.warning("Less can stay on the device, since its memory cannot be watched. %s", error)
    return _taps[device]


def recent_peak_bytes() -> int:
    """Since `restart_peak`. With no tap, it is that of the process."""
    return live_bytes() + own.peak_over_now() if (own := tap()) else peak_bytes()


def restart_peak() -> None:
    """Paddle's own figure is the user's, and stays."""
    if own := tap():
        own.restart_peak()


def free_cache() -> None:
    """Gives the device back what Paddle's allocator holds and no tensor uses."""
    if cached_bytes():
        idle_chunks.free()


def _statistic(read: Callable[[str, int], int], name: str = "Allocated") -> int:
    return 0 if kind() == "cpu" else read(name, number())


def reserved_bytes() -> int:
    """What Paddle's allocator has taken from the device, for tensors and for its cache."""
    return _statistic(paddle.base.core.device_memory_stat_current_value, "Reserved")


def cached_bytes() -> int:
    """What Paddle's allocator holds and no tensor uses, in pieces of any size."""
    return reserved_bytes() - live_bytes()


def allocatable_bytes() -> int:
    """What the device would still give to Paddle's allocator."""
    return max(0, _total_and_free()[1] - _CUDA_KEEPS * (kind() == "gpu"))


def capacity() -> int:
    """The most that this process could have on the device."""
    total, free = _total_and_free()
    return min(total, free + reserved_bytes())


def _total_and_free() -> tuple[int, int]:
    """Under CUDA, the total leaves out what other processes hold."""
    if kind() == "gpu":
        available = paddle.base.core.gpu_memory_available()
        return available + reserved_bytes(), available
    if kind() == "xpu":
        return paddle.device.xpu.memory_total(), paddle.device.xpu.memory_total() - paddle.device.xpu.memory_used()
    place, total, free = _custom_place(paddle.get_device()), ctypes.c_size_t(), ctypes.c_size_t()
    symbols.call(symbols.MEMORY_OF_CUSTOM_DEVICE, references.native(place), ctypes.byref(total), ctypes.byref(free))
    return total.value, free.value


def stage(name: str) -> AbstractContextManager[object]:
    """A named range in Paddle's profiler."""
    return RecordEvent(f"trainer_plugins: {name}") if in_profiler_mode() else nullcontext()
