"""Pins host memory that already exists, through CUDA's driver.

Paddle's own pinned allocator wastes up to a third of what it takes, and gives a null pointer when it runs out. The
driver locks exactly the pages that it is given, and reports a failure.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import paddle

from trainer_plugins.compat.native import symbols
from trainer_plugins.compat.paddle import devices

SHARE_FLAG = "FLAGS_fraction_of_cuda_pinned_memory_to_use"
_FOR_ALL_CONTEXTS = 1


class Driver(Protocol):
    def lock(self, address: int, size: int) -> bool: ...

    def unlock(self, address: int) -> None: ...


class _Cuda(Driver):
    """The driver works in the calling thread's context, and memory is unlocked by whichever thread drops it last.

    One with no context would fail, and leave the pages locked while their addresses go to other memory. So each call
    brings the context of the thread that made this.
    """

    def __init__(self) -> None:
        paddle.device.synchronize()  # CUDA 11 makes the selected device's context current only at the next call
        self._library, self._context, self._process = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), os.getpid()
        self._library.cuCtxGetCurrent(ctypes.pointer(self._context))

    def lock(self, address: int, size: int) -> bool:
        if os.getpid() != self._process:  # a forked child cannot use CUDA
            return False
        with self._in_context():
            register = self._library.cuMemHostRegister_v2
            return register(ctypes.c_void_p(address), ctypes.c_size_t(size), _FOR_ALL_CONTEXTS) == 0

    def unlock(self, address: int) -> None:
        if os.getpid() == self._process:
            with self._in_context():
                self._library.cuCtxSynchronize()  # a copy may still be reading the pages
                self._library.cuMemHostUnregister(ctypes.c_void_p(address))

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        has_pushed = self._library.cuCtxPushCurrent_v2(self._context) == 0
        try:
            yield
        finally:
            if has_pushed:
                self._library.cuCtxPopCurrent_v2(ctypes.pointer(ctypes.c_void_p()))


def driver() -> Driver | None:
    """Of the current device, if it can pin."""
    if devices.kind() != "gpu":
        return None
    symbols.call(symbols.SELECT_GPU, devices.number())
    return _Cuda()


def allowed_share() -> float:
    """Of the host's memory."""
    return paddle.get_flags(SHARE_FLAG)[SHARE_FLAG]
