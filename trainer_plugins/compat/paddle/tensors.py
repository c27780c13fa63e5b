"""Views of tensors, and tensors over NumPy memory. Of a distributed tensor, all this sees this rank's part.

Methods are called through the class `Tensor`, so that a tensor's keeper (see `interception`) does not hear of them.
"""

import ctypes
import math
import zlib
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
from paddle import Tensor, _C_ops, in_dynamic_mode
from paddle.base import core, data_feeder, dygraph
from paddle.base.framework import _current_expected_place

from trainer_plugins.compat.paddle import modes
from trainer_plugins.foundation import dtypes

_Dense = getattr(core, "DenseTensor", None) or core.LoDTensor


def host_scalar() -> Tensor:
    """It may be made as this package is imported. After `enable_static()`, Paddle's constructor would segfault."""
    with nullcontext() if in_dynamic_mode() else dygraph.guard(core.CPUPlace()):
        return core.eager.Tensor(value=np.zeros(1, np.float32), place=core.CPUPlace())


_PLACEHOLDER = host_scalar()
NO_SHAPE = [-1]  # that of an absent tensor
stored_shape = Tensor.shape.__get__


@cache
def dtype_name(dtype: Any) -> str:
    name = data_feeder.convert_dtype(dtype)
    return "bfloat16" if name == "uint16" else name


def local(tensor: Tensor) -> Tensor:
    """This rank's values, with no copy."""
    return Tensor._local_value(tensor) if tensor.is_dist() else tensor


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
    return math.prod(own_shape(tensor) if tensor.is_dist() else tensor.shape)


def size(tensor: Tensor) -> int:
    """In bytes."""
    return math.prod(own_shape(tensor) if tensor.is_dist() else tensor.shape) * tensor.element_size()


def view(tensor: Tensor, start: int, length: int, shape: Sequence[int] | None = None) -> Tensor:
    """Elements of a contiguous tensor, on any place. `Tensor._slice` would copy a host tensor to the device."""
    return _wrap(_dense_view(tensor, start, length, shape))


def _dense_view(tensor: Tensor, start: int, length: int, shape: Sequence[int] | None) -> Any:
    flat, tensor = _Dense(), local(tensor) if tensor.is_dist() else tensor
    flat._share_data_with(Tensor.get_tensor(tensor))
    flat._set_dims([math.prod(tensor.shape)])
    part = flat._slice(start, start + length)
    if shape is not None:
        part._set_dims(list(shape))
    return part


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


def of_numbers(array: np.ndarray) -> Tensor:
    """The same for a contiguous array in the form that `as_array` gives."""
    return from_array(array.view(dtypes.stored(array.dtype.name)))


def as_array(tensor: Tensor) -> np.ndarray:
    """A flat array over a host tensor's memory, which it keeps alive."""
    if not on_host(tensor):
        raise ValueError(f"The host cannot read memory of {tensor.place}.")
    dtype = dtype_name(tensor.dtype)
    memory: Any = (ctypes.c_byte * (count(tensor) * dtypes.itemsize(dtype))).from_address(Tensor.data_ptr(tensor))
    memory.owner = tensor
    return np.frombuffer(memory, dtypes.numeric(dtype))


def number(value: Any) -> float:
    """Of a number, or of a tensor or an array with one element. From NumPy 2.5 on, `float` refuses the shape [1]."""
    return float(value.item() if isinstance(value, Tensor | np.ndarray) else value)


def checksum(tensor: Tensor) -> int:
    """Of a contiguous tensor in host memory."""
    return zlib.crc32(as_array(tensor).view(np.uint8).data)


def converted(tensor: Tensor, dtype: str) -> Tensor:
    """A contiguous host tensor in a type, flat. Paddle would convert it on the device."""
    if dtype_name(tensor.dtype) == dtype:
        return flat(tensor)
    with np.errstate(over="ignore"):
        return from_array(as_array(tensor).astype(dtypes.numeric(dtype)).view(dtypes.stored(dtype)))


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


def replace_memory(tensor: Tensor, source: Tensor, start: int = 0) -> None:
    """Makes `tensor` use the memory of a contiguous `source`, keeping its identity, shape and attributes."""
    shape = own_shape(tensor)
    part = _dense_view(source, start, math.prod(shape), shape)
    if tensor.is_dist():
        whole = placed(_wrap(part), tensor.process_mesh, tensor.placements)
        part = whole.get_tensor()
    Tensor.get_tensor(tensor)._share_data_with(part)


def point_at(
    values: Sequence[Tensor], buffer: Tensor, starts: list[int], stops: list[int], shapes: list[list[int]]
) -> None:
    """`replace_memory` for many tensors and a flat buffer, with no Python for each."""
    if any(map(Tensor.is_dist, values)):
        for tensor, start in zip(values, starts, strict=True):
            replace_memory(tensor, buffer, start)
        return
    parts = list(map(Tensor.get_tensor(buffer)._slice, starts, stops))
    list(map(_Dense._set_dims, parts, shapes))
    list(map(_Dense._share_data_with, map(Tensor.get_tensor, values), parts))


def empty(length: int, dtype: Any) -> Tensor:
    """On the current device. `paddle.empty` takes five times as long to check its arguments."""
    return _C_ops.empty([length], dtype, _current_expected_place())


def joined(values: Sequence[Tensor], starts: Sequence[int], length: int = 0) -> Tensor:
    """A flat copy of contiguous tensors of one type, each from its start on, with zeros between and up to `length`."""
    parts, end = [], 0
    for tensor, start in zip([*values, None], [*starts, length], strict=True):
        if start > end:
            parts.append(_C_ops.full([start - end], 0.0, values[0].dtype, _current_expected_place()))
        if tensor is not None:
            end = start + math.prod(tensor.shape)
            parts.append(reshaped(tensor, [end - start]))
    return modes.without_casts(_C_ops.concat, parts, 0)


def reshaped(tensor: Tensor, shape: list[int]) -> Tensor:
    """`shaped` for a plain tensor that is dense and contiguous, in a third of the time."""
    result = core.eager.Tensor.__new__(core.eager.Tensor)
    tensor._share_buffer_to(result)
    result.get_tensor()._set_dims(shape)
    return result


def share(tensor: Tensor, source: Tensor) -> None:
    """Makes a dense `tensor` use the memory, shape and type of `source`."""
    Tensor.get_tensor(tensor)._share_data_with(Tensor.get_tensor(source))


def alias(tensor: Tensor) -> Tensor:
    """Another dense tensor over the same elements, outside any gradient graph."""
    return _wrap(Tensor.get_tensor(tensor))


def contiguous(tensor: Tensor) -> Tensor:
    """The values, outside any gradient graph. They are copied only if they have to be."""
    return Tensor.detach(local(tensor)).contiguous()


def make_contiguous(values: Iterable[Tensor]) -> None:
    for tensor in values:
        if not tensor.is_contiguous():
            replace_memory(tensor, contiguous(tensor))


def has_memory(tensor: Tensor) -> bool:
    return Tensor._is_initialized(tensor) and stored_shape(tensor) != NO_SHAPE


def are_one(first: Tensor, second: Tensor) -> bool:
    """Whether the two Python objects stand for one tensor."""
    return first._is_shared_underline_tensor_with(second)


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether the two are the same elements of the same memory."""
    if not (has_memory(first) and has_memory(second) and first.is_dense() and second.is_dense()):
        return False
    return len({(Tensor.data_ptr(one), one.dtype, *one.shape, *one.strides) for one in (first, second)}) == 1


def stamp(tensor: Tensor) -> tuple[int, int]:
    """It changes when an operator works on the tensor in place, or gives it other memory."""
    return Tensor._inplace_version(tensor), Tensor.data_ptr(tensor)


def stamps(values: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The same for many."""
    return list(zip(map(Tensor._inplace_version, values), map(Tensor.data_ptr, values), strict=True))


class _OpenTensor(Tensor):
    pass


def opened(tensor: Tensor, kind: Any = _OpenTensor) -> Tensor:
    """The same tensor as an object that takes a subclass, and in Paddle 2 attributes, as a plain one does not."""
    result = kind.__new__(kind)
    tensor._share_underline_tensor_to(result)
    return result


def form(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def check_form(param: Tensor, expected: str) -> None:
    if form(param) != expected:
        raise RuntimeError(
            f"Parameter {param.name} changed from {expected} to {form(param)} during training, so its "
            "optimizer state no longer fits it. Change it before the optimizer is created."
        )


def flat(tensor: Tensor) -> Tensor:
    return view(tensor, 0, count(tensor))


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return view(tensor, 0, count(tensor), shape)
