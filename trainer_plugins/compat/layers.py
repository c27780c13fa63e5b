"""A layer's parameters, and who owns them."""

from collections.abc import Iterator
from typing import Any

from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn import Layer

from trainer_plugins.compat.tensors import Tensor


def is_compiled(layer: Layer) -> bool:
    """Whether `to_static` has made one program of the layer and all below it."""
    return isinstance(layer.forward, StaticFunction)


def eager_layers(model: Layer) -> list[Layer]:
    """The layers whose hooks run as Python."""
    found: dict[Layer, None] = {}
    waiting = [model]
    while waiting:
        if (layer := waiting.pop()) not in found:
            found[layer] = None
            waiting += [] if is_compiled(layer) else list(layer.children())[::-1]
    return list(found)


def used_by(layer: Layer) -> list[Tensor]:
    """The layer's own parameters, and any that it keeps in a plain list, tuple or dict."""
    own = layer.parameters(include_sublayers=is_compiled(layer))
    loose = [value for name, value in vars(layer).items() if name not in ("_parameters", "_buffers")]
    return [*own, *tensors_in(loose)]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def sparse_parameters(model: Layer) -> list[Tensor]:
    """Those that will get sparse gradients."""
    weights = [layer.weight for layer in model.sublayers(True) if vars(layer).get("_sparse") is True]
    return [weight for weight in weights if not weight.stop_gradient]
