"""What the self-tests of this package share.

Note [Self-tests]
The modules here rely on how Paddle's C++ objects are laid out, which any release may change. A wrong guess would read
or write at a wild address, and end the process with no traceback. So before its first use, each module:
1. builds a sample through Paddle's public interface, whose right answers it therefore knows;
2. finds or confirms its offsets on that sample, reading only through `read`, which cannot crash;
3. only then runs its real code on the sample, and compares the answers.
A failure at any point is a `RuntimeError` that names the versions installed and those that are tested.
"""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from trainer_plugins.compat import versions

WORD = ctypes.sizeof(ctypes.c_void_p)
HEADER = object.__basicsize__  # Paddle's own fields follow those that every Python object has


class _Mismatch(Exception):
    pass


@contextmanager
def testing(purpose: str) -> Iterator[None]:
    """Around a self-test. `purpose` completes "trainer_plugins has to"."""
    try:
        yield
    except (_Mismatch, OSError, ValueError, AttributeError, TypeError) as error:
        raise versions.failed_self_test(purpose, error) from error


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _Mismatch(otherwise)


def read(address: int, size: int) -> bytes:
    """Up to a page of this process's memory. It goes through a pipe, so a bad address is the system's to refuse."""
    reader, writer = os.pipe()
    try:
        written = os.write(writer, (ctypes.c_char * size).from_address(int(address)))
        require(written == size, "an object is shorter than expected")
        return os.read(reader, size)
    finally:
        os.close(reader)
        os.close(writer)


def words(address: int, count: int) -> list[int]:
    return list(struct.unpack(f"{count}n", read(address, count * WORD)))


def word(address: int) -> int:
    return words(address, 1)[0]


def offset_of(value: int, address: int, count: int, what: str) -> int:
    """In bytes, of the first of `count` words at `address` that holds `value`."""
    for offset in range(0, count * WORD, WORD):  # one at a time: the memory may end after the object
        if word(address + offset) == value:
            return offset
    raise _Mismatch(f"{what} is not where expected")
