"""A layer's tensors that are no parameters, such as rotary tables."""

from paddle.nn import Layer

from trainer_plugins.compat.paddle.tensors import Tensor


def own(layer: Layer) -> list[Tensor]:
    return [buffer for buffer in dict.values(layer._buffers) if isinstance(buffer, Tensor)]


def of(model: Layer) -> list[Tensor]:
    return [buffer for layer in model.sublayers(include_self=True) for buffer in own(layer)]
