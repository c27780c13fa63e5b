"""The entries of `layer.sharded_state_dict()`, through which Paddle's flex format reads and writes a model.

Each is a `ShardedWeight`: a tensor, its `local_tensor`, and where that lies in the whole. Paddle gives the tensor
straight to operators, which an absent one refuses. So reading `local_tensor` counts as reading `layer.weight` does:
the weight is lent to the device until the reader lets go of it. Paddle first goes over all entries, several times, for
their names and types alone. Those readers are `names.FLEX_DESCRIBERS`, and bring nothing to the device.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import callers
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches

ShardedWeight = Any


def exist() -> bool:
    """Paddle has them from 3.2 on."""
    return hasattr(Layer, names.FLEX_ENTRIES)


def is_one(value: object) -> bool:
    return isinstance(value, sys.modules[names.FLEX_ENTRY_MODULE].ShardedWeight)


def tensor_of(weight: ShardedWeight) -> Tensor:
    """As it is, which may be absent."""
    return vars(weight)[names.FLEX_TENSOR]


def watch(layer: Layer, on_read: Callable[[int], None], patches: Patches) -> None:
    """Calls `on_read` with a tensor's `id` whenever code takes it out of an entry of the layer's."""

    def sharded_state_dict(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        found = original(*args, **kwargs)
        for weight in found.values():
            if type(weight) is sys.modules[names.FLEX_ENTRY_MODULE].ShardedWeight:
                weight.__class__, weight.on_read = _watched(), on_read
        return found

    if exist():
        patches.wrap(layer, names.FLEX_ENTRIES, sharded_state_dict)


@cache
def _watched() -> type:
    kind = sys.modules[names.FLEX_ENTRY_MODULE].ShardedWeight

    def read(weight: ShardedWeight) -> Tensor:
        reader = sys._getframe(1)
        if not (callers.in_framework(reader) and reader.f_code.co_name in names.FLEX_DESCRIBERS):
            weight.on_read(id(tensor_of(weight)))
        return tensor_of(weight)

    def replace(weight: ShardedWeight, tensor: Tensor) -> None:
        weight.__dict__[names.FLEX_TENSOR] = tensor

    return type(kind.__name__, (kind,), {names.FLEX_TENSOR: property(read, replace), "__module__": kind.__module__})
