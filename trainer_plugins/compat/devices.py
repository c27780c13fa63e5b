"""The current device: its memory, pinned host memory, streams and events."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from trainer_plugins import dtypes
from trainer_plugins.compat import tensors
from trainer_plugins.compat.tensors import Tensor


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


def pinned(tensor: Tensor) -> Tensor:
    return tensor._copy_to(paddle.CUDAPinnedPlace(), True)


def peak_bytes() -> int:
    """The most that tensors have taken on the device."""
    if kind() == "cpu":
        return 0
    return paddle.base.core.device_memory_stat_peak_value("Allocated", int(paddle.get_device().split(":")[1]))


def new_stream() -> Any:
    return paddle.device.Stream()


def compute_stream() -> Any:
    return paddle.device.current_stream()


def on_stream(stream: Any) -> Any:
    """A context that holds for the whole process, so only the training thread may enter it."""
    return paddle.device.stream_guard(stream)
