"""Runs a stock embedding layer on some of its rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import paddle
from paddle.nn import Layer

from trainer_plugins.compat.paddle.optimizers import replaced
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import is_foreign


def is_plain(layer: Layer) -> bool:
    """Whether it only looks rows up, and gives its table a dense gradient."""
    is_stock = type(layer).forward is paddle.nn.Embedding.forward and not is_foreign(layer, "forward")
    return is_stock and "weight" in layer._parameters and not layer._sparse and not getattr(layer, "_max_norm", None)


def table(layer: Layer) -> Tensor:
    """Its keeper does not hear of this."""
    return dict.__getitem__(layer._parameters, "weight")


def running(layer: Layer, forward: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """Inside, a call of the layer runs `forward`."""
    return replaced(layer, forward=forward)


def on_rows(
    layer: Layer, forward: Callable[[Tensor], Tensor], rows: Tensor, numbers: np.ndarray, ids: Tensor
) -> Tensor:
    """`rows` are those of the table with these `numbers`, and `ids` index them."""
    padding = None if layer._padding_idx is None else np.flatnonzero(numbers == layer._padding_idx % len(table(layer)))
    index = int(padding[0]) if padding is not None and len(padding) else None
    with replaced(layer, weight=rows, _padding_idx=index):
        return forward(ids)
