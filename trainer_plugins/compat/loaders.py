"""The readers of weight files that put all of a file on the current device."""

import sys
from collections.abc import Callable

import paddle

from trainer_plugins.compat import devices
from trainer_plugins.patches import Patches

_USERS_OF_LOAD_TORCH = ("paddlenlp.transformers.conversion_utils", "paddleformers.transformers.model_utils")


def read_to_host(patches: Patches) -> None:
    """Until `patches` are undone."""
    patches.wrap(paddle, "load", _on_cpu)
    for name in _USERS_OF_LOAD_TORCH:
        if hasattr(module := sys.modules.get(name), "load_torch"):
            patches.wrap(module, "load_torch", _on_cpu)


def _on_cpu(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    with devices.using("cpu"):
        return original(*args, **kwargs)
