"""A layer's parameters, and who owns them."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn import Layer

from trainer_plugins.compat.paddle import buffers
from trainer_plugins.compat.paddle.tensors import Tensor, dtype_name
from trainer_plugins.foundation import dtypes
from trainer_plugins.foundation.patches import unpatched

_PARTS = ("_parameters", "_sub_layers", "_forward_pre_hooks", "_forward_post_hooks")
_TABLES = frozenset((*_PARTS, "_buffers"))
_OBSERVERS = ("paddle.quantization", "paddle.nn.quant.quant_layers")
BOOKKEEPING = frozenset(("_built", "_parameters", "_buffers"))  # attributes that change, and mean nothing to a pass
SWITCHES = ("training", "disable_lora")
_MAY_HAVE_TENSORS = (Tensor, dict, list, tuple)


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


def has_forward(layer: Layer) -> bool:
    """A container, such as a `LayerList`, has none."""
    return type(layer).forward is not Layer.forward


def keeps_statistics(layer: Layer) -> bool:
    """Whether its operator writes to its own tensors, which leaves no trace on them."""
    if isinstance(layer, paddle.nn.layer.norm._BatchNormBase | paddle.nn.BatchNorm):
        return layer.training and not layer._use_global_stats
    return isinstance(layer, paddle.nn.SpectralNorm) or type(layer).__module__.startswith(_OBSERVERS)


def hooks_of(layer: Layer) -> list[object]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values()]


def attribute_tables(layer: Layer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Where `layer.name = value` goes, unless that is a layer or a parameter."""
    return vars(layer), layer._buffers


def named_parameters(layer: Layer) -> list[tuple[str, Tensor]]:
    """Its own. No keeper hears of it."""
    return [(name, param) for name, param in dict.items(layer._parameters) if param is not None]


def named_buffers(layer: Layer) -> list[tuple[str, Tensor]]:
    """Its own. No keeper hears of it."""
    return [(name, buffer) for name, buffer in dict.items(layer._buffers) if isinstance(buffer, Tensor)]


def own_attributes(layer: Layer) -> dict[str, Any]:
    """All that `layer.name` can find, sublayers aside, without our patches. No keeper hears of it."""
    own = _attributes_of_every_layer()
    plain = unpatched({name: value for name, value in vars(layer).items() if name not in own and name != "_buffers"})
    return {**plain, **dict(dict.items(layer._parameters)), **dict(dict.items(layer._buffers))}


def rebuilt(
    kind: type[Layer],
    attributes: dict[str, Any],
    tensor: Callable[[Tensor], Tensor],
    sublayer: Callable[[Layer], Layer],
) -> Layer:
    """A layer with these attributes, but for what the two functions make of its tensors and sublayers."""
    layer = object.__new__(kind)
    vars(layer).update(attributes)
    for table, convert in (("_parameters", tensor), ("_buffers", tensor), ("_sub_layers", sublayer)):
        vars(layer)[table] = {
            name: None if one is None else convert(one) for name, one in dict.items(attributes[table])
        }
    return layer


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, EagerParamBase)


def used_by(layer: Layer) -> list[Tensor]:
    """The layer's own parameters and buffers, and any that it keeps in a plain list, tuple or dict."""
    own = layer.parameters(include_sublayers=is_compiled(layer))
    return [*own, *loose(layer), *(buffers.of(layer) if is_compiled(layer) else buffers.own(layer))]


def loose(layer: Layer) -> list[Tensor]:
    """The tensors among its plain attributes."""
    return tensors_in([value for name, value in vars(layer).items() if name not in _TABLES])


def kept_by(found: Iterable[Layer]) -> list[Tensor]:
    """What their forward passes may have stored on them. Paddle makes a buffer of a tensor that is set on one."""
    own = _attributes_of_every_layer()
    values = [attributes[name] for attributes in map(vars, found) for name in attributes.keys() - own]
    return tensors_in([value for value in values if issubclass(type(value), _MAY_HAVE_TENSORS)])


@cache
def _attributes_of_every_layer() -> frozenset[str]:
    with paddle.utils.unique_name.guard():
        return frozenset(vars(Layer())) - {"_buffers"}


def results_in(outputs: Any) -> list[Tensor]:
    is_record = not isinstance(outputs, Tensor | tuple | dict) and dataclasses.is_dataclass(outputs)
    return tensors_in(vars(outputs) if is_record else outputs)


def attributes_of(outputs: Any) -> list[Tensor]:
    """The tensors of returned objects, such as a distribution."""
    outputs = list(outputs.values()) if isinstance(outputs, dict) else outputs
    listed = outputs if isinstance(outputs, tuple | list) else [outputs]
    return tensors_in([getattr(one, "__dict__", None) for one in listed if not isinstance(one, Tensor | Layer)])


def is_set_up(layer: Layer) -> bool:
    """Whether its constructor has got past that of `Layer`."""
    return "_forward_post_hooks" in vars(layer)


def structure(found: Sequence[Layer]) -> list[int]:
    """It changes when one of the layers gets another parameter, sublayer, hook or `forward`."""
    attributes = list(map(vars, found))
    tables = [one[table] for one in attributes for table in _PARTS]
    forwards = [*[type(layer).forward for layer in found], *[one.get("forward") for one in attributes]]
    return list(map(id, chain(*map(dict.values, tables), forwards)))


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


def tensors_in(value: Any) -> list[Tensor]:
    """`value` is the user's: it may contain itself, or be a dead weak proxy, of which `isinstance` raises."""
    found, waiting, seen = [], [value], set()
    while waiting:
        if issubclass(kind := type(value := waiting.pop()), Tensor):
            found.append(value)
        elif issubclass(kind, (dict, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            waiting += reversed(dict.values(value) if issubclass(kind, dict) else value)
    return found


def sparse_parameters(model: Layer) -> list[Tensor]:
    """Those that will get sparse gradients."""
    weights = [layer.weight for layer in model.sublayers(True) if vars(layer).get("_sparse") is True]
    return [weight for weight in weights if not weight.stop_gradient]
