"""The forms in which our hooks keep a tensor that an operator has saved, and where one lies in its memory."""

import sys
import weakref
from collections import Counter
from typing import ClassVar, NamedTuple

import paddle

from trainer_plugins.compat import names
from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import callers, modes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor


class Packed:
    def read(self) -> Tensor:
        """The tensor, for the backward pass."""
        raise NotImplementedError


def version_of(tensor: Tensor) -> int:
    """Each operator that works in place raises it, for the tensor and all its views."""
    return Tensor._inplace_version(tensor)


def check_unchanged(shape: list[int], saved_version: int, version: int) -> None:
    """Paddle makes this check itself only where there are no hooks, and never of what a `PyLayer` has saved."""
    if version != saved_version and callers.outside(sys._getframe()).f_code.co_name != names.PY_LAYER_READER:
        raise RuntimeError(
            f"A tensor of shape {shape} that the backward pass needs has been modified by an inplace operation: its "
            f"version is {version}, and was {saved_version} when it was saved. Use the form of that operation with no "
            "underscore, or clone the tensor first."
        )


class PackedTensor(Packed):
    """One that stays where it is, without its history: a node that saved its own output would never be freed."""

    def __init__(self, tensor: Tensor, *, is_checked: bool) -> None:
        self._tensor = tensor if tensor.is_leaf else tensor.detach()
        if not tensor.is_leaf:
            self._tensor.stop_gradient = tensor.stop_gradient
        self._version = version_of(tensor) if is_checked and tensor.is_dense() else None

    def read(self) -> Tensor:
        if self._version is not None:
            check_unchanged(self._tensor.shape, self._version, version_of(self._tensor))
        return self._tensor


class PackedWeight(PackedTensor):
    """A node lets go of what it has saved once it has run, but never of what is packed. So we count the reads."""

    _spent: ClassVar[Counter[int]] = Counter()  # those that have been read, by their tensor

    def __init__(self, weight: Tensor, *, is_checked: bool) -> None:
        super().__init__(weight, is_checked=is_checked)
        self._is_spent = False

    def read(self) -> Tensor:
        if not self._is_spent:
            self._is_spent = True
            self._spent[key := references.native(self._tensor)] += 1
            weakref.finalize(self, self._spent.subtract, [key])
        return super().read()

    @classmethod
    def waiting_owners(cls, weight: Tensor) -> int:
        """Its owners, without the nodes that have run."""
        return references.owners_of_tensor(weight) - (cls._spent[references.native(weight)] if cls._spent else 0)


def is_shape_only(tensor: Tensor) -> bool:
    """Under `create_graph`, a node saves again what the first node kept only for its shape."""
    if not tensor.is_dense() or Tensor._is_initialized(tensor):
        return False
    return tensors.stored_shape(tensor) != tensors.NO_SHAPE and tensors.count(tensor) > 0


class PackedShape(Packed):
    """Paddle wants memory back for such a tensor, although nothing reads it."""

    def __init__(self, tensor: Tensor) -> None:
        self._length, self._dtype = form_of(tensor).stop, tensor.dtype

    def read(self) -> Tensor:
        return paddle.empty([self._length], self._dtype)


class Form(NamedTuple):
    """Where a tensor lies in its allocation, in elements. Paddle applies this to whatever memory it gets back.

    For `x[:, ::-1]` of a contiguous [4, 6], the strides are [6, -1], `first` is 5, `start` 0 and `stop` 24.
    """

    first: int  # the element at index 0
    start: int  # the lowest element
    stop: int  # past the highest
    shape: list[int]
    strides: list[int] | None  # if it is not contiguous

    def shifted(self, by: int) -> "Form":
        return self._replace(first=self.first + by, start=self.start + by, stop=self.stop + by)


def form_of(tensor: Tensor) -> Form:
    first, shape = tensor.offset // tensor.element_size(), list(tensor.shape)
    if tensor.is_contiguous():
        return Form(first, first, first + tensors.count(tensor), shape, None)
    strides = list(tensor.strides)
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    below, above = sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0)
    return Form(first, first + below, first + above + 1, shape, strides)


def run_of(views: list[Tensor], start: int, stop: int) -> Tensor:
    """Consecutive elements of the allocation that these tensors share, whatever their strides."""
    origin = min(views, key=Tensor.data_ptr)
    if origin.offset != start * origin.element_size():  # the lowest element is the last of a reversed view
        origin = _strided(origin, [1], [1], start)
    result = tensors.alias(tensors._PLACEHOLDER)
    result.get_tensor()._set_dims([stop - start])
    origin._unsafe_share_buffer_to(result)
    return result


def in_form(allocation: Tensor, form: Form) -> Tensor:
    """`form` counts from the first element of the flat `allocation`."""
    if form.strides is None:
        return tensors.view(allocation, form.start, form.stop - form.start, form.shape)
    return _strided(allocation, form.shape, form.strides, form.first + allocation.offset // allocation.element_size())


def at_offset(tensor: Tensor, form: Form) -> Tensor:
    """The tensor, or a copy of it in a new allocation, so that it lies as `form` says. Other shapes are left alone."""
    if not (tensor.is_dense() and tensors.has_memory(tensor)) or tensor.offset == form.first * tensor.element_size():
        return tensor
    own = form_of(tensor)
    if (own.shape, own.strides) != (form.shape, form.strides):
        return tensor
    values = tensors.flat(tensor) if own.strides is None else run_of([tensors.alias(tensor)], own.start, own.stop)
    allocation = paddle.empty([form.stop], tensor.dtype)
    tensors.copy(tensors.view(allocation, form.start, form.stop - form.start), values, tensors.size(values))
    moved = in_form(allocation, form)
    moved.stop_gradient = tensor.stop_gradient
    return moved


def _strided(tensor: Tensor, shape: list[int], strides: list[int], first: int) -> Tensor:
    view = modes.without_casts(paddle.as_strided, tensor, shape, strides, first * tensor.element_size())
    return tensors.alias(view)


def empty(tensor: Tensor) -> None:
    """Takes its memory, until `tensors.share` gives it other."""
    Tensor.get_tensor(tensor)._clear()
