"""Reads and adjusts the device of this process, which must have imported Paddle under `environment()`."""

import ctypes
import functools
import gc
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from .compiler import LIBRARY_NAME
from .variables import checked_cap, checked_lazy_mode, checked_link_speed

_CounterVisitor = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)


def counters() -> dict[str, int]:
    """Returns what the device has done since `reset_counters()`. A missing key reads as 0."""
    values: Counter[str] = Counter()
    _plugin().emu_visit_counters(_CounterVisitor(lambda name, value: values.update({name.decode(): value})))
    return values


def reset_counters() -> None:
    _plugin().emu_reset_counters()


@contextmanager
def lazy(mode: int) -> Iterator[None]:
    """Holds asynchronous copies back until something waits for them: 1 on side streams, 2 on all, 0 on none."""
    with _exchanged(_plugin().emu_exchange_laziness, checked_lazy_mode(mode)):
        yield


@contextmanager
def link(speed: float) -> Iterator[None]:
    """Limits copies to `speed` bytes a second each way, or lifts the limit with 0. It overrides lazy mode.

    Copies that are under way when the block begins or ends arrive at once.
    """
    with _exchanged(_plugin().emu_exchange_link_speed, checked_link_speed(speed)):
        yield


@contextmanager
def timed(*, products: float, link_speed: float = 0, collectives: float = 0) -> Iterator[None]:
    """Gives work a duration: a launch returns at once, and a wait lasts until the work is due.

    `products` is in elements of weights a second, and the others are in bytes a second. All ranks enter it together.
    """
    plugin = _plugin()
    with (
        link(link_speed),
        _exchanged(plugin.emu_exchange_collective_speed, int(collectives)),
        _exchanged(plugin.emu_exchange_product_speed, int(products)),
    ):
        yield


def keep_busy(seconds: float) -> None:
    """In timed mode, books the time of a kernel that is no product."""
    _plugin().emu_keep_busy(ctypes.c_int64(int(seconds * 1e9)))


def idle_at() -> float:
    """When, by `time.perf_counter`, the kernels launched so far will have ended. It does not wait."""
    return time.perf_counter() + _plugin().emu_seconds_until_idle()


@contextmanager
def ascend() -> Iterator[None]:
    """Adam and AdamW compute as on Ascend."""
    with _exchanged(_plugin().emu_exchange_ascend, 1):
        yield


@contextmanager
def broken() -> Iterator[None]:
    """Asynchronous copies, waits for events and questions about memory fail, and Paddle's C++ throws."""
    with _exchanged(_plugin().emu_exchange_broken, 1):
        yield


def selected_device() -> int | None:
    """The one that the calling thread has selected, if any."""
    number = _plugin().emu_selected_device()
    return None if number < 0 else number


class PageLocks:
    """Stands where CUDA's driver pins memory. What it has locked does not count in `pageable_h2d_bytes`."""

    def lock(self, address: int, size: int) -> bool:
        _plugin().emu_lock_pages(ctypes.c_size_t(address), ctypes.c_size_t(size))
        return True

    def unlock(self, address: int) -> None:
        _plugin().emu_unlock_pages(ctypes.c_size_t(address))


@contextmanager
def capped(bytes: int) -> Iterator[None]:
    """Limits the device's memory, tensors that already exist included. Past the limit, Paddle raises MemoryError."""
    release_cache()  # Paddle would hand out its cached memory without asking the device
    with _exchanged(_plugin().emu_exchange_capacity, checked_cap(bytes)):
        yield


def release_cache() -> int:
    """Returns the bytes that stay reserved: the allocator's chunks in which a tensor still lives."""
    gc.collect()
    _paddle_device().empty_cache()
    return _paddle_device().memory_reserved(_device_id())


def live_bytes() -> int:
    """Returns the bytes that tensors hold on the device, each rounded up to a multiple of 64."""
    return _paddle_device().memory_allocated(_device_id())


def peak_bytes() -> int:
    """Returns the most that `live_bytes()` has been since `reset_peak()`."""
    return _paddle_device().max_memory_allocated(_device_id())


def reset_peak() -> None:
    """Starts a new peak at the tensors that are still in use."""
    gc.collect()  # a finished trainer sits in reference cycles, and holds its tensors until they are collected
    _paddle_device().reset_max_memory_allocated(_device_id())


@contextmanager
def _exchanged(exchange: Callable[[int], int], value: int) -> Iterator[None]:
    previous = exchange(value)
    try:
        yield
    finally:
        exchange(previous)


@functools.cache
def _plugin() -> ctypes.CDLL:
    """Opens the library that Paddle has loaded, and never a second copy of it."""
    plugin = ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY_NAME)), mode=os.RTLD_NOLOAD)
    plugin.emu_seconds_until_idle.restype = ctypes.c_double
    for setting in ("laziness", "capacity", "link_speed", "product_speed", "collective_speed", "ascend", "broken"):
        exchange = getattr(plugin, f"emu_exchange_{setting}")
        exchange.argtypes = [ctypes.c_int64]
        exchange.restype = ctypes.c_int64
    return plugin


def _paddle_device() -> ModuleType:
    import paddle

    return paddle.device


def _device_id() -> int:
    return int(os.environ.get("FLAGS_selected_npus", "0"))  # noqa: SIM112 (Paddle's spelling)
