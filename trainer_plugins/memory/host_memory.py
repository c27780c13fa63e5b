"""Host memory that lasts: a forked child shares it and gets no copy, and what the link copies is pinned."""

import ctypes
import mmap
import weakref
from bisect import bisect_right, insort
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate

import numpy as np

from trainer_plugins.compat.native import page_locks
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes, host_limits, progress
from trainer_plugins.foundation.log import logger

_CACHE_LINE = 64  # a vector that straddles two costs two accesses


class Copied(IntEnum):
    """How often the link copies a buffer."""

    NEVER = 0
    EACH_STEP = 1
    EACH_PASS = 2
    EACH_BUCKET = 3


class Pins:
    """The pages that are locked. Where the limit is reached, those that are copied least often give way."""

    def __init__(self, driver: page_locks.Driver, limit: int) -> None:
        self._driver, self._limit = driver, limit
        self._locked: dict[Copied, dict[int, int]] = {copied: {} for copied in Copied}  # sizes by address
        self._starts: list[int] = []  # all those addresses, in order
        self.size, self._has_warned = 0, False

    def lock(self, address: int, size: int, copied: Copied) -> None:
        for lesser in (level for level in Copied if level < copied):
            while self.size + size > self._limit >= size and self._locked[lesser]:
                self.unlock([next(iter(self._locked[lesser]))])
                self._warn()
        if self.size + size <= self._limit and self._driver.lock(address, size):
            self._locked[copied][address] = size
            insort(self._starts, address)
            self.size += size
        else:
            self._warn()

    def unlock(self, addresses: Sequence[int]) -> None:
        for locked in self._locked.values():
            for address in locked.keys() & addresses:
                self.size -= locked.pop(address)
                self._starts.remove(address)
                self._driver.unlock(address)

    def covers(self, address: int, size: int) -> bool:
        after = bisect_right(self._starts, address)
        starts = self._starts[max(0, after - 1) : after]  # a slice, since a finalizer may unlock at any moment
        ranges = [(start, start + locked.get(start, 0)) for start in starts for locked in self._locked.values()]
        return any(start <= address and address + size <= stop for start, stop in ranges)

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Could not pin all the host memory that is copied; going on unpinned, with slower transfers, for what "
                "is copied least. Raise %s to pin more.",
                page_locks.SHARE_FLAG,
            )


_pins: list[Pins] = []
_mappings: "weakref.WeakValueDictionary[int, mmap.mmap]" = weakref.WeakValueDictionary()  # by address


def pins() -> Pins | None:
    """Those of the process, if its device can pin."""
    if not _pins and (driver := page_locks.driver()):
        _pins.append(
            Pins(driver, int(page_locks.allowed_share() * host_limits.memory().total) // host_limits.local_ranks())
        )
    return _pins[0] if _pins else None


def is_pageable(tensor: Tensor) -> bool:
    """Whether it is in host memory that is not pinned, where the device can pin."""
    if not (locks := pins()) or not tensor.place.is_cpu_place():
        return False
    return not locks.covers(Tensor.data_ptr(tensor), tensors.size(tensor))


def zeros(lengths: Sequence[int], dtype: str, copied: Copied) -> list[Tensor]:
    """Buffers in one mapping, which lasts as long as any of them. A page costs nothing until it is used or pinned."""
    locks = pins() if copied else None
    alignment = mmap.PAGESIZE if locks else _CACHE_LINE
    sizes = [-(-length * dtypes.itemsize(dtype) // alignment) * alignment for length in lengths]
    *starts, total = accumulate(sizes, initial=0)
    memory = _mapping(total)
    if locks:
        addresses = [memory.ctypes.data + start for start in starts]
        with progress.bar(progress.PINNING, total):
            for address, size in zip(addresses, sizes, strict=True):
                locks.lock(address, size, copied)
                progress.advance(size, progress.PINNING)
        weakref.finalize(memory, locks.unlock, addresses).atexit = False  # type: ignore[misc]
    parts = (memory[start:][:size].view(dtypes.stored(dtype)) for start, size in zip(starts, sizes, strict=True))
    return [tensors.from_array(part[:length]) for part, length in zip(parts, lengths, strict=True)]


class Discarder:
    """Frees the pages of earlier tensors from `zeros` that nobody will read again, while their mappings last."""

    def __init__(self) -> None:
        self._origins = sorted(_mappings.keys())

    def __call__(self, tensor: Tensor | np.ndarray) -> None:
        if isinstance(tensor, Tensor) and tensors.on_host(tensor) and self._origins:
            origin = self._origins[bisect_right(self._origins, tensor.data_ptr()) - 1]
            start, mapping = tensor.data_ptr() - origin, _mappings.get(origin)
            first, stop = start + -start % mmap.PAGESIZE, start + tensors.size(tensor)
            if mapping and 0 <= start < len(mapping) and (length := stop - stop % mmap.PAGESIZE - first) > 0:
                mapping.madvise(mmap.MADV_REMOVE, first, length)


def _mapping(size: int) -> np.ndarray:
    """`tracemalloc` counts it with NumPy's arrays."""
    try:
        mapping = mmap.mmap(-1, max(size, 1))
    except OSError as error:
        raise MemoryError(f"The host has no room for another {size:,} bytes. Use --offload_dir.") from error
    memory = np.frombuffer(mapping, np.uint8)
    _mappings[memory.ctypes.data] = mapping
    trace = np.lib.tracemalloc_domain, ctypes.c_void_p(memory.ctypes.data)
    ctypes.pythonapi.PyTraceMalloc_Track(*trace, ctypes.c_size_t(size))
    weakref.finalize(memory, ctypes.pythonapi.PyTraceMalloc_Untrack, *trace)
    return memory
