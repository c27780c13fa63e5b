"""A layer's parameters: who owns them, and a way to notice that one is being read."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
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


class _Watched(OrderedDict):
    on_read: Callable[[Tensor], None] | None = None

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        if self.on_read is not None:
            self.on_read(param)
        return param

    def items(self) -> Any:  # listing the parameters is no read
        return dict.items(self)

    def values(self) -> Any:
        return dict.values(self)


def watch_reads(layer: Layer, on_read: Callable[[Tensor], None]) -> Callable[[], None]:
    """Calls `on_read` whenever code says `layer.<parameter>`. Returns the function that ends this."""
    watched = vars(layer)["_parameters"] = _Watched(layer._parameters)
    watched.on_read = on_read
    return lambda: vars(layer).update(_parameters=OrderedDict(watched.items()))
