"""Rows of a parameter on the host that have come to the device without it, and the way down for their gradient."""

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle
from paddle.autograd import PyLayer, PyLayerContext

from trainer_plugins.compat.native import py_layers
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.hooks import backward, gradient_hooks, hook_errors, interception
from trainer_plugins.runtime import waves


def with_gradient(rows: Tensor, copy: HostCopy, numbers: np.ndarray) -> Tensor:
    """`rows` have the values of the parameter at these distinct `numbers` of its first axis, in any shape."""
    contexts = []

    def begin(context: PyLayerContext) -> Tensor:
        context.send = hook_errors.noting(partial(_gradient_of_table, copy, numbers))
        contexts.append(context)
        return rows

    # Paddle keeps a tied table's other gradient until this one has come: in a round, one for each micro-batch.
    is_cut_off = copy.row_sink and waves.is_in_strand()
    output = _Rows.apply(_anchor() if is_cut_off else copy.tensor, begin)
    py_layers.make_repeatable(output, contexts.pop())
    return output


def as_leaf(rows: Tensor, copy: HostCopy, numbers: np.ndarray) -> Tensor:
    """The same, but the gradient leaves as soon as it exists, and `paddle.grad` cannot find it.

    Paddle runs a leaf's node at once, and any other only after all that were ready before it. There, the gradients
    of all a layer's experts could be waiting together.
    """

    def send(gradient: Tensor) -> None:
        if backward.current() and not _sink(copy, numbers, gradient):
            raise RuntimeError(
                f"{copy.tensor.name} has got a gradient hook, or left its optimizer, between a forward pass and its "
                "backward pass. Do that before the forward pass."
            )

    rows.stop_gradient = False
    gradient_hooks.on_gradient(rows, hook_errors.noting(send))
    return rows


def can_sink(copy: HostCopy) -> bool:
    """Whether rows of its gradient can go to the host by themselves. The user's hooks have to get all of it."""
    return copy.row_sink is not None and not gradient_hooks.has_foreign_hooks(copy.tensor)


def _sink(copy: HostCopy, numbers: np.ndarray, gradient: Tensor) -> bool:
    if not (copy.row_sink and can_sink(copy)):
        return False
    interception.before_accumulation(copy.tensor)
    copy.row_sink(numbers, tensors.reshaped(gradient.contiguous(), [len(numbers), copy.length // copy.shape[0]]))
    return True


def _anchor() -> Tensor:
    """A tensor that only makes a node need a gradient."""
    anchor = tensors.host_scalar()
    anchor.stop_gradient = False
    return anchor


def _gradient_of_table(copy: HostCopy, numbers: np.ndarray, gradient: Tensor) -> Tensor | None:
    """The user's hooks, and `paddle.grad`, get the whole gradient."""
    if backward.current() and _sink(copy, numbers, gradient):
        return None
    rows = gradient.reshape([len(numbers), *copy.shape[1:]])
    return paddle.scatter_(paddle.zeros(copy.shape, gradient.dtype), paddle.to_tensor(numbers), rows)


class _Rows(PyLayer):
    @staticmethod
    def forward(context: PyLayerContext, table: Tensor, begin: Callable[[PyLayerContext], Tensor]) -> Tensor:
        return begin(context)

    @staticmethod
    def backward(context: PyLayerContext, gradient: Tensor) -> Tensor | None:
        return context.send(gradient)
