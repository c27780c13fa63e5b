"""Whether other code holds a gradient, and what can be done to the tensor in its hands.

A *handle* is `param.grad` itself or a `detach()` of it. It shares Paddle's dense tensor, and can get other memory.
A *view* is another dense tensor over the same memory. Nothing leads to it: it can only be counted.
"""

import sys

import numpy as np

from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import grads, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes


def has_handles(param: Tensor) -> bool:
    """Of the parameter's gradient, to which the caller itself must not refer."""
    gradient = grads.of(param)
    if gradient is None or not gradient.is_dense():
        return False
    if grads.has_main_grad(param):  # all get one Python object: the parameter, this frame and `getrefcount` have it
        return sys.getrefcount(gradient) > 3 or references.owners_of_tensor(gradient) > 1
    return references.owners_of_tensor(gradient) > 2


def has_views(gradient: Tensor | None) -> bool:
    """Of a gradient that has its memory to itself."""
    return gradient is not None and gradient.is_dense() and references.owners_of_memory(gradient) > 1


def is_held(param: Tensor) -> bool:
    return has_handles(param) or has_views(grads.of(param))


def is_held_beside(owner: dict[int, Tensor], key: int) -> bool:
    """Whether anything but `owner` refers to the values of `owner[key]`."""
    return sys.getrefcount(owner[key]) > 2 or references.is_shared(owner[key])


def take_off(param: Tensor) -> Tensor:
    """Leaves the parameter with no gradient, and returns the one that it had, unharmed."""
    gradient = grads.of(param)
    assert gradient is not None
    grads.bind(param, tensors.alias(gradient))
    grads.unbind(param)
    return gradient


def empty(gradient: Tensor, param: Tensor) -> None:
    """As the stock `clear_grad(set_to_zero=False)` leaves it. A `detach()` of a master gradient keeps its values."""
    if not grads.has_main_grad(param):
        return gradient.get_tensor()._clear()
    if references.owners_of_tensor(gradient) > 1:  # its memory may be a part of a buffer that is used again
        tensors.share(gradient, gradient.clone())
    gradient._clear()


def spoil(gradient: Tensor) -> None:
    """Makes whatever reads one of its handles raise. An empty tensor would answer `numpy()` with an empty array."""
    tensors.share(gradient, tensors.from_array(np.empty(0, dtypes.stored(tensors.dtype_name(gradient.dtype)))))
    gradient.get_tensor()._set_dims(tensors.NO_SHAPE)
