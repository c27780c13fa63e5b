"""paddleformers saves linear weights transposed, as Hugging Face has them, and first transposes all on the device."""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from paddle.nn import Layer

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import absence, interception


def in_save_pretrained(layer: Layer, patches: Patches) -> None:
    """Until `patches` are undone, a model transposes the weights that are absent from the device on the host."""
    if hasattr(type(layer), names.TRANSPOSER):
        patches.wrap(layer, names.TRANSPOSER, _transposed)


def in_unified_checkpoints(patches: Patches) -> None:
    """The same for the trainer's writers, which do not ask the model."""
    for module in map(sys.modules.get, names.TRANSPOSING_WRITERS):
        if mixin := getattr(module, names.CONVERSIONS, None):
            method = partial(_transposed, getattr(mixin, names.TRANSPOSER))
            patches.set(module, names.CONVERSIONS, SimpleNamespace(**{names.TRANSPOSER: method}))


def _transposed(original: Callable[..., dict[str, Any]], state_dict: dict[str, Any], keys: object) -> dict[str, Any]:
    """The stock function also takes arrays, and so an array in a weight's place shows whether it is to be turned."""
    absent = {key: value for key, value in state_dict.items() if isinstance(value, Tensor) and absence.is_absent(value)}
    probes = {key: np.empty([1] * (weight.ndim - 1) + [2]) for key, weight in absent.items()}
    found = original({**dict(state_dict.items()), **probes}, keys)
    for key, weight in absent.items():
        found[key] = weight if found[key] is probes[key] else _turned(weight)
    return found


def _turned(weight: Tensor) -> Tensor:
    flat = interception.read(weight, 0, tensors.count(weight))
    values = tensors.as_array(flat if tensors.on_host(flat) else flat.cpu()).reshape(weight.shape).T
    return tensors.shaped(tensors.of_numbers(values.flatten()), values.shape)
