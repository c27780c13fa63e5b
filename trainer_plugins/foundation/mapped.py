"""Files mapped into memory, kept from piling up in the process as they are read or written."""

import ctypes
import mmap
import weakref
from typing import IO

import numpy as np

_libc = ctypes.CDLL(None)
_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def map_file(file: IO[bytes], writable: bool) -> np.ndarray:
    """The file's bytes. The array stays valid after the file is closed."""
    # Paddle wraps only writable arrays, so a file that is only read is mapped copy-on-write.
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_COPY)
    _maps.add(mapping)
    return np.frombuffer(mapping, np.uint8)


def forget_pages() -> None:
    """Hands the pages touched so far back to the system's cache, which writes them out and drops them as it needs."""
    for mapping in _maps:
        mapping.madvise(mmap.MADV_DONTNEED)


def forget(address: int, size: int) -> None:
    """The same for a range of a file that is mapped writable."""
    skip = address % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(address - skip), ctypes.c_size_t(size + skip), mmap.MADV_DONTNEED)


class _Forgetful(np.ndarray):
    @property  # type: ignore[misc]
    def shape(self) -> tuple[int, ...]:
        forget_pages()
        return super().shape


def forgetful(array: np.ndarray) -> np.ndarray:
    """For other code, which copies such arrays one after another and asks each for its shape first."""
    return array.view(_Forgetful)
