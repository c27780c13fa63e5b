"""The current device: its memory, pinned host memory, streams and events."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

import numpy as np
import paddle
import psutil

from trainer_plugins import dtypes
from trainer_plugins.compat import tensors, versions
from trainer_plugins.compat.tensors import Tensor

Event: TypeAlias = paddle.device.Event
Stream: TypeAlias = paddle.device.Stream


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


def can_pin() -> bool:
    return kind() == "gpu"


_pinned_sizes: dict[int, int] = {}


def pinned(tensor: Tensor) -> Tensor:
    """Past its limit Paddle's allocator gives a null pointer, and the copy crashes. So this stops short of that."""
    flag = "FLAGS_fraction_of_cuda_pinned_memory_to_use"
    size, limit = (
        tensors.count(tensor) * tensor.element_size(),
        paddle.get_flags(flag)[flag] * psutil.virtual_memory().total,
    )
    if sum(_pinned_sizes.values()) + size > 0.8 * limit:
        raise MemoryError(f"The state nears the share of RAM that Paddle may pin. Raise {flag} to pin more.")
    result = tensor._copy_to(paddle.CUDAPinnedPlace(), True)
    _pinned_sizes[id(result)] = size
    weakref.finalize(result, _pinned_sizes.pop, id(result))
    return result


def live_bytes() -> int:
    """What tensors take on the device."""
    return _statistic(paddle.base.core.device_memory_stat_current_value)


def peak_bytes() -> int:
    return _statistic(paddle.base.core.device_memory_stat_peak_value)


def _statistic(read: Callable[[str, int], int]) -> int:
    return 0 if kind() == "cpu" else read("Allocated", int(paddle.get_device().split(":")[1]))


def new_stream() -> Stream:
    return paddle.device.Stream()


def compute_stream() -> Stream:
    if kind() == "xpu":
        versions.require_paddle_3("Offload on an XPU")
    return paddle.device.current_stream()


def on_stream(stream: Stream) -> AbstractContextManager[None]:
    """A context that holds for the whole process, so only the training thread may enter it."""
    return paddle.device.stream_guard(stream)
