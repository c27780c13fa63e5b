"""Functions of Paddle's C++ that its Python does not offer."""

import ctypes
from collections.abc import Callable
from functools import cache

import paddle

from trainer_plugins.compat import versions

COPY = "_ZN3phi12memory_utils4CopyERKNS_5PlaceEPvS3_PKvmS4_"  # to a place and address, from another, bytes, stream
SYNCHRONIZE_EVENT = "_ZNK3phi5event5Event11SynchronizeEv"
MEMORY_OF_CUSTOM_DEVICE = "_ZN3phi13DeviceManager11MemoryStatsERKNS_5PlaceEPmS4_"  # a place, the total, what is free


@cache
def function(symbol: str, arguments: int) -> Callable[..., None]:
    """It runs without Python's interpreter lock. Every argument is an address or a size."""
    found = getattr(ctypes.CDLL(paddle.base.libpaddle.__file__), symbol, None)
    if found is None:
        raise versions.missing(symbol)
    found.argtypes, found.restype = [ctypes.c_void_p] * arguments, None
    return found
