"""`paddle.jit.save` of a model whose weights are not on the device.

It traces the model, which needs no values, and then writes the tensors of `to_static_state_dict()`. Those would all
come to the device at once, so it gets host tensors in their place. It gets them for the weights that are on the device
too, because Paddle writes all the tensors through the device of the first.
"""

import sys
from collections.abc import Callable
from typing import Any

from paddle.base import dygraph
from paddle.nn import Layer

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import callers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import interception


def from_the_host(layer: Layer, patches: Patches) -> None:
    patches.wrap(layer, "to_static_state_dict", _state_dict)


def _state_dict(original: Callable[..., dict[str, Tensor]], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    found = original(*args, **kwargs)
    if callers.outside(sys._getframe()).f_globals["__name__"] != names.EXPORTER:
        return found
    with dygraph.guard():  # the export runs in static mode
        return {key: _on_host(tensor) for key, tensor in found.items()}


def _on_host(tensor: Tensor) -> Tensor:
    values = interception.read(tensor, 0, tensors.count(tensor)) if interception.keeper_of(tensor) else tensor
    if not tensors.has_memory(values):
        return tensor
    copy = tensors.shaped(values if tensors.on_host(values) else tensors.contiguous(values).cpu(), tensor.shape)
    copy.name = tensor.name
    return copy
