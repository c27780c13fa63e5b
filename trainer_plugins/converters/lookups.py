"""A large embedding on the host sends up only the rows that a batch names, and takes down only their gradient."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer, PyLayerContext
from paddle.nn import Layer

from trainer_plugins.compat.native import py_layers
from trainer_plugins.compat.paddle import embeddings, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.groups.registry import Groups
from trainer_plugins.hooks import backward, gradient_hooks, hook_errors, interception
from trainer_plugins.runtime import waves


def tables(found: Iterable[Layer], groups: Groups) -> dict[Layer, Tensor]:
    """The layers that can run without their table on the device."""
    plain = {layer: embeddings.table(layer) for layer in found if embeddings.is_plain(layer)}
    on_host = {layer: table for layer, table in plain.items() if groups.host_copy(table)}
    if on_host and paddle.in_dynamic_mode():
        py_layers.tested_offset()  # now, and not inside the first pass that needs it
    return on_host


def around(groups: Groups, layer: Layer, call: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
    """Stands in for a call of such a layer. The user's hooks on it see the ids and the result as they always do."""
    copy = groups.host_copy(embeddings.table(layer)) if embeddings.is_plain(layer) else None
    if not (paddle.in_dynamic_mode() and copy and copy.size >= copy.link.limit):
        return call(*inputs, **options)
    if groups.by_tensor[id(copy.tensor)].is_present:  # its own code may have to wait for other micro-batches
        return call(*inputs, **options)
    with embeddings.running(layer, partial(_forward, groups, layer, layer.forward)):
        return call(*inputs, **options)


def _forward(groups: Groups, layer: Layer, original: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    table = embeddings.table(layer)
    copy, group = groups.host_copy(table), groups.by_tensor.get(id(table))
    if not (copy and group) or group.is_present or not tensors.count(x):
        return original(x)
    numbers, ids = np.unique(x.numpy(), return_inverse=True)
    if numbers[0] < 0 or numbers[-1] >= table.shape[0]:  # Paddle says what is wrong
        return original(x)
    group.keep_changes()
    values = copy.rows(numbers)
    rows = paddle.empty(values.shape, table.dtype)
    copy.link.upload([(rows, tensors.of_numbers(values))], copy.link.mark(), fleeting=True).precede_compute()
    if not table.stop_gradient and paddle.is_grad_enabled():
        rows = _with_gradient(rows, copy, numbers.astype(np.int64))
    return embeddings.on_rows(layer, original, rows, numbers, paddle.to_tensor(ids.reshape(x.shape)))


def _with_gradient(rows: Tensor, copy: HostCopy, numbers: np.ndarray) -> Tensor:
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


def _anchor() -> Tensor:
    """A tensor that only makes a node need a gradient."""
    anchor = tensors.host_scalar()
    anchor.stop_gradient = False
    return anchor


def _gradient_of_table(copy: HostCopy, numbers: np.ndarray, gradient: Tensor) -> Tensor | None:
    """The user's hooks, and `paddle.grad`, get the whole gradient."""
    if copy.row_sink and backward.current() and not gradient_hooks.has_foreign_hooks(copy.tensor):
        interception.before_accumulation(copy.tensor)
        copy.row_sink(numbers, gradient)
        return None
    return paddle.scatter_(paddle.zeros(copy.shape, gradient.dtype), paddle.to_tensor(numbers), gradient)


class _Rows(PyLayer):
    @staticmethod
    def forward(context: PyLayerContext, table: Tensor, begin: Callable[[PyLayerContext], Tensor]) -> Tensor:
        return begin(context)

    @staticmethod
    def backward(context: PyLayerContext, gradient: Tensor) -> Tensor | None:
        return context.send(gradient)
