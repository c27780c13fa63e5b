"""Pins host memory that already exists, through CUDA's driver.

Paddle's own pinned allocator wastes up to a third of what it takes, and gives a null pointer when it runs out. The
driver locks exactly the pages that it is given, and reports a failure.
"""

import ctypes
from typing import Protocol

import paddle

from trainer_plugins.compat import devices

SHARE_FLAG = "FLAGS_fraction_of_cuda_pinned_memory_to_use"
_FOR_ALL_CONTEXTS = 1


class Driver(Protocol):
    def lock(self, address: int, size: int) -> bool: ...

    def unlock(self, address: int) -> None: ...


class _Cuda(Driver):
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def lock(self, address: int, size: int) -> bool:
        paddle.device.synchronize()  # which also makes the device's context current on this thread
        register = self._library.cuMemHostRegister_v2
        return register(ctypes.c_void_p(address), ctypes.c_size_t(size), _FOR_ALL_CONTEXTS) == 0

    def unlock(self, address: int) -> None:
        self._library.cuMemHostUnregister(ctypes.c_void_p(address))


def driver() -> Driver | None:
    """Of the current device, if it can pin."""
    return _Cuda() if devices.kind() == "gpu" else None


def allowed_share() -> float:
    """Of the host's memory."""
    return paddle.get_flags(SHARE_FLAG)[SHARE_FLAG]
