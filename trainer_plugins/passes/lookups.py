"""A large embedding on the host sends up only the rows that a batch names, and takes down only their gradient."""

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle
from paddle.autograd import PyLayer, PyLayerContext
from paddle.nn import Layer

from trainer_plugins.compat import backward, embeddings, grads, interception, layer_hooks, py_layers, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.passes.residency import Residency
from trainer_plugins.weights.hosted import Hosted


def look_up_on_host(layer: Layer, residency: Residency) -> None:
    if embeddings.is_plain(layer) and isinstance(residency.find(embeddings.table(layer)), Hosted):
        residency.watch(layer)
        residency.looked_up[layer] = partial(embeddings.table, layer)
        residency.patches.wrap(layer, "forward", partial(_forward, layer, residency))
        layer_hooks.keep_copies_plain(layer, residency.patches)


def _forward(layer: Layer, residency: Residency, original: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    table = embeddings.table(layer)
    hosted = residency.find(table)
    if not isinstance(hosted, Hosted) or hosted.is_present or hosted.size < hosted.link.limit or not tensors.count(x):
        return original(x)
    numbers, ids = np.unique(x.numpy(), return_inverse=True)
    if numbers[0] < 0 or numbers[-1] >= table.shape[0]:  # Paddle says what is wrong
        return original(x)
    hosted.keep_changes()
    values = tensors.as_array(hosted.home).reshape(table.shape)[numbers]
    hosted.forget_pages()
    rows = paddle.empty(values.shape, table.dtype)
    hosted.link.upload([(rows, tensors.of_numbers(values))], hosted.link.mark(), fleeting=True).precede_compute()
    if not table.stop_gradient and paddle.is_grad_enabled():
        rows = _with_gradient(rows, hosted, numbers.astype(np.int64))
    return embeddings.on_rows(layer, original, rows, numbers, paddle.to_tensor(ids.reshape(x.shape)))


def _with_gradient(rows: Tensor, hosted: Hosted, numbers: np.ndarray) -> Tensor:
    contexts = []

    def begin(context: PyLayerContext) -> Tensor:
        context.hosted, context.numbers = hosted, numbers
        contexts.append(context)
        return rows

    output = _Rows.apply(hosted.params[0], begin)
    py_layers.make_repeatable(output, contexts.pop())
    return output


class _Rows(PyLayer):
    @staticmethod
    def forward(context: PyLayerContext, table: Tensor, begin: Callable[[PyLayerContext], Tensor]) -> Tensor:
        return begin(context)

    @staticmethod
    def backward(context: PyLayerContext, gradient: Tensor) -> Tensor | None:
        hosted, table = context.hosted, context.hosted.params[0]
        # The user's hooks, and `paddle.grad`, get the whole gradient.
        if hosted.row_sink and backward.current() and not grads.has_foreign_hooks(table):
            interception.before_accumulation(table)
            hosted.row_sink(context.numbers, gradient)
            return None
        whole = paddle.zeros(table.shape, gradient.dtype)
        return paddle.scatter_(whole, paddle.to_tensor(context.numbers), gradient)
