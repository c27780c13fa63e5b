"""Where many parameters' values or gradients are, without asking each one.

A step checks this for every tensor, since other code may have replaced any. The offsets in Paddle's objects are found
on a sample, through reads that cannot crash.
"""

import ctypes
import os
from collections.abc import Sequence
from functools import cache

import numpy as np
import paddle

from trainer_plugins.compat import versions
from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.kernels.pointer_loop import NOT_DENSE, Offsets, data_addresses

_AUTOGRAD = 16  # a tensor is two shared pointers: to its values, and to this


class Addresses:
    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self._tensors = np.array(list(map(id, params)), np.int64) + object.__basicsize__

    def of_values(self) -> np.ndarray:
        found = data_addresses(self._tensors, _offsets(), False)
        return np.array(list(map(Tensor.data_ptr, self._params))) if found.min() == NOT_DENSE else found

    def of_gradients(self) -> np.ndarray:
        """0 for a parameter that has none or is frozen, and -1 for one that is not dense."""
        return data_addresses(self._tensors, _offsets(), True)


def _read(address: int, size: int) -> np.ndarray:
    """Through a pipe, so that the system checks the address."""
    reader, writer = os.pipe()
    with open(reader, "rb") as source, open(writer, "wb", buffering=0) as sink:
        sink.write((ctypes.c_char * size).from_address(address))
        return np.frombuffer(source.read(size), np.int64)


def _find(address: int, size: int, value: int) -> int:
    return 8 * _read(address, size).tolist().index(value)


@cache
def _offsets() -> tuple[int, ...]:
    whole = devices.host_zeros(4096, "float32")
    sample, gradient = tensors.view(whole, 1237, 1), tensors.view(whole, 0, 1)
    with paddle.no_grad():
        sample.stop_gradient = False
        sample._copy_gradient_from(gradient)
    try:
        dense, meta = references.native(sample), int(_read(id(sample) + object.__basicsize__ + _AUTOGRAD, 8)[0])
        trained = _read(meta, 64).view(np.uint8)
        sample.stop_gradient = True
        (is_frozen,) = np.flatnonzero(_read(meta, 64).view(np.uint8) != trained)
        allocation = int(_read(dense + references.MEMORY_POINTER, 8)[0])
        if _read(int(_read(meta + 8, 8)[0]), 8)[0] != references.native(gradient):
            raise ValueError
        start, data = _find(dense, references.MEMORY_POINTER, 4 * 1237), _find(allocation, 32, whole.data_ptr())
    except (OSError, ValueError, OverflowError) as error:
        raise versions.missing("the places of a tensor's pointers") from error
    return tuple(Offsets(int(_read(dense, 8)[0]), references.MEMORY_POINTER, start, data, _AUTOGRAD, 8, int(is_frozen)))
