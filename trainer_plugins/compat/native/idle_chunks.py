"""Empties the cache of Paddle's allocator, safely.

`empty_cache` walks the allocator's tables without its lock, and a data loader's thread that allocates meanwhile ends
the process with a segmentation fault. While the flag `free_idle_chunk` is set, freeing any tensor does the same work
under the lock. Python cannot set that flag, so this writes its variable.
"""

import ctypes
from contextlib import suppress
from functools import cache

import paddle

from trainer_plugins.compat.native import symbols

FLAG = symbols.Function("empty its cache", "_ZN12paddle_flags21FLAGS_free_idle_chunkE")


@cache
def setting() -> bool:
    """The user's. Read it before anything of ours writes the flag."""
    return ctypes.c_bool.from_address(symbols.address(FLAG)).value


def free() -> None:
    flag = ctypes.c_bool.from_address(symbols.address(FLAG))
    with suppress(MemoryError):  # Paddle has then emptied the cache itself
        smallest = paddle.empty([1], "uint8")
        before, flag.value = setting(), True
        try:
            del smallest
        finally:
            flag.value = before
