"""Paddle's `LSTM`, `GRU` and `SimpleRNN`, whose constructors make their weights views of one hidden parameter.

That saves cuDNN a copy. The layers give the same result without it.
"""

from paddle.nn import Layer
from paddle.nn.layer.rnn import RNNBase

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import interception


def is_flattened(layer: Layer) -> bool:
    return isinstance(layer, RNNBase)


def flattened_parameters(layer: Layer) -> list[Tensor]:
    return layer.parameters() if is_flattened(layer) else []


def unflatten(layer: Layer) -> list[Tensor]:
    """Gives each weight memory of its own, which can then be freed alone. Returns the weights."""
    for flat in vars(layer).get("_flat_weight", ()) if is_flattened(layer) else ():
        for param in layer.parameters() if tensors.has_memory(flat) else ():
            if not interception.keeper_of(param) and tensors.has_memory(param):
                tensors.replace_memory(param, tensors.flat(param).clone())
        flat._clear_data()
    return flattened_parameters(layer)
