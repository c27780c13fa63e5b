"""A large embedding on the host sends up only the rows that a batch names, and takes down only their gradient."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from trainer_plugins.compat.native import py_layers
from trainer_plugins.compat.paddle import embeddings, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.converters.rows import with_gradient
from trainer_plugins.groups.registry import Groups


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
        rows = with_gradient(rows, copy, numbers.astype(np.int64))
    return embeddings.on_rows(layer, original, rows, numbers, paddle.to_tensor(ids.reshape(x.shape)))
