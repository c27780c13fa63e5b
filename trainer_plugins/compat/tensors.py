"""Views of tensors, and tensors over NumPy memory. Of a distributed tensor, all this sees this rank's part."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.base import core, data_feeder

from trainer_plugins import dtypes

_Dense = getattr(core, "DenseTensor", None) or core.LoDTensor
_PLACEHOLDER = core.eager.Tensor(value=np.zeros(1, np.float32), place=core.CPUPlace())


@cache
def dtype_name(dtype: Any) -> str:
    name = data_feeder.convert_dtype(dtype)
    return "bfloat16" if name == "uint16" else name


def local(tensor: Tensor) -> Tensor:
    """This rank's values, with no copy."""
    return tensor._local_value() if tensor.is_dist() else tensor


def placed(values: Tensor, mesh: Any, placements: Sequence[Any]) -> Tensor:
    """The distributed tensor of which this rank has `values`, with no copy."""
    return core.dtensor_from_local(values, mesh, placements)


def parts_of(tensor: Tensor) -> list[int]:
    """Into how many parts its mesh cuts each dimension of a distributed tensor."""
    parts = [1] * tensor.ndim
    for ranks, placement in zip(tensor.process_mesh.shape, tensor.placements, strict=True):
        if placement.is_shard():
            parts[placement.get_dim()] *= ranks
    return parts


def own_shape(tensor: Tensor) -> Sequence[int]:
    if not tensor.is_dist():
        return tensor.shape
    if has_memory(tensor):
        return tensor._local_shape
    return [length // parts for length, parts in zip(tensor.shape, parts_of(tensor), strict=True)]


def count(tensor: Tensor) -> int:
    """The number of elements. `Tensor.size` takes fifty times as long."""
    return math.prod(own_shape(tensor))


def size(tensor: Tensor) -> int:
    """In bytes."""
    return count(tensor) * tensor.element_size()


def view(tensor: Tensor, start: int, length: int, shape: Sequence[int] | None = None) -> Tensor:
    """Elements of a contiguous tensor, on any place. `Tensor._slice` would copy a host tensor to the device."""
    flat, tensor = _Dense(), local(tensor)
    flat._share_data_with(tensor.get_tensor())
    flat._set_dims([math.prod(tensor.shape)])
    part = flat._slice(start, start + length)
    if shape is not None:
        part._set_dims(list(shape))
    return _wrap(part)


def _wrap(dense: Any) -> Tensor:
    """Not by the constructor, which leaks a list at each call."""
    result = core.eager.Tensor.__new__(core.eager.Tensor)
    _PLACEHOLDER._share_buffer_to(result)
    result.get_tensor()._share_data_with(dense)
    return result


def on_host(tensor: Tensor) -> bool:
    return tensor.place.is_cpu_place() or tensor.place.is_cuda_pinned_place()


def from_array(array: np.ndarray) -> Tensor:
    """A host tensor over the array's memory, which it keeps alive."""
    dense = _Dense()
    dense.set(array, core.CPUPlace(), True)
    return _wrap(dense)


def as_array(tensor: Tensor) -> np.ndarray:
    """A flat array over a host tensor's memory, which it keeps alive."""
    if not on_host(tensor):
        raise ValueError(f"The host cannot read memory of {tensor.place}.")
    dtype = dtype_name(tensor.dtype)
    memory: Any = (ctypes.c_byte * (count(tensor) * dtypes.itemsize(dtype))).from_address(tensor.data_ptr())
    memory.owner = tensor
    return np.frombuffer(memory, dtypes.numeric(dtype))


def copy(target: Tensor, source: Tensor, limit: int, *, blocking: bool = True) -> None:
    """Copies between contiguous tensors of one type and size, at most `limit` bytes at a time."""
    target, source = local(target), local(source)
    total, step = count(source), max(1, limit // source.element_size())
    if total != count(target):  # Paddle would write past the end of a view
        raise ValueError(f"Cannot copy {total} elements into {count(target)}.")
    if total <= step and target.shape == source.shape:  # Paddle would give the target the source's shape
        return Tensor.copy_(target, source, blocking)  # a parameter's own `copy_` replaces its memory
    for start in range(0, total, step):
        length = min(step, total - start)
        view(target, start, length).copy_(view(source, start, length), blocking)


def replace_memory(tensor: Tensor, source: Tensor) -> None:
    """Makes `tensor` use the memory of a contiguous `source`, keeping its identity, shape and attributes."""
    reshaped = view(source, 0, count(tensor), own_shape(tensor))
    if tensor.is_dist():
        reshaped = placed(reshaped, tensor.process_mesh, tensor.placements)
    tensor.get_tensor()._share_data_with(reshaped.get_tensor())


def contiguous(tensor: Tensor) -> Tensor:
    """The values, outside any gradient graph. They are copied only if they have to be."""
    return local(tensor).detach().contiguous()


def make_contiguous(values: Iterable[Tensor]) -> None:
    for tensor in values:
        if not tensor.is_contiguous():
            replace_memory(tensor, contiguous(tensor))


def has_memory(tensor: Tensor) -> bool:
    return tensor._is_initialized()


def drop_memory(tensor: Tensor) -> None:
    """Keeps the shape and type. An operator that is then given the tensor raises an error."""
    tensor.get_tensor()._clear()


def flat(tensor: Tensor) -> Tensor:
    return view(tensor, 0, count(tensor))


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return view(tensor, 0, count(tensor), shape)
