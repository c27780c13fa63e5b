"""A layer's parameters, and who owns them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn import Layer

from trainer_plugins import dtypes
from trainer_plugins.compat import buffers
from trainer_plugins.compat.tensors import Tensor, dtype_name

_TABLES = ("_parameters", "_buffers", "_sub_layers", "_forward_pre_hooks", "_forward_post_hooks")
_PLAIN = {type(None), bool, int, float, str}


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
    """The layer's own parameters and buffers, and any that it keeps in a plain list, tuple or dict."""
    own = layer.parameters(include_sublayers=is_compiled(layer))
    return [*own, *_loose(layer), *(buffers.of(layer) if is_compiled(layer) else buffers.own(layer))]


def kept_by(layer: Layer) -> list[Tensor]:
    """What its forward pass may have stored on it. Paddle makes a buffer of a tensor that is set as an attribute."""
    return [*_loose(layer), *buffers.own(layer)]


def _loose(layer: Layer) -> Iterator[Tensor]:
    attributes = vars(layer).items()
    return tensors_in([value for name, value in attributes if type(value) not in _PLAIN and name not in _TABLES])


def is_set_up(layer: Layer) -> bool:
    """Whether its constructor has got past that of `Layer`."""
    return "_forward_post_hooks" in vars(layer)


def structure(found: Iterable[Layer]) -> list[int]:
    """It changes when one of the layers gets another parameter or sublayer."""
    return [
        id(part) for layer in found for table in (layer._parameters, layer._sub_layers) for part in dict.values(table)
    ]


def holders(found: Iterable[Layer]) -> Counter[int]:
    """How many of the layers, and of those below them, have each parameter, by its `id`."""
    seen, waiting = set(), list(found)
    while waiting:
        if (layer := waiting.pop()) not in seen and layer is not None:
            seen.add(layer)
            waiting += layer._sub_layers.values()
    return Counter(id(param) for layer in seen for param in dict.values(layer._parameters))


def declared_size(shape: Any, dtype: Any) -> int:
    """From the arguments of `create_parameter`."""
    return math.prod(shape) * dtypes.itemsize(dtype_name(dtype))


def tensors_in(value: Any, within: tuple[int, ...] = ()) -> Iterator[Tensor]:
    """`value` is the user's: it may contain itself, or be a dead weak proxy, of which `isinstance` raises."""
    if issubclass(kind := type(value), Tensor):
        yield value
    elif issubclass(kind, (dict, list, tuple)) and id(value) not in within:
        for item in value.values() if issubclass(kind, dict) else value:
            yield from tensors_in(item, (*within, id(value)))


def sparse_parameters(model: Layer) -> list[Tensor]:
    """Those that will get sparse gradients."""
    weights = [layer.weight for layer in model.sublayers(True) if vars(layer).get("_sparse") is True]
    return [weight for weight in weights if not weight.stop_gradient]
