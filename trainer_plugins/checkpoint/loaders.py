"""The readers of weight files that put all of a file on the current device."""

import inspect
import sys
import threading
from collections.abc import Callable

import paddle

from trainer_plugins.checkpoint import flex_loading
from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import devices
from trainer_plugins.foundation.patches import Patches

_turn = threading.RLock()  # the current device is the whole process's, and paddleformers may read on several threads


def read_to_host(patches: Patches) -> None:
    """Until `patches` are undone."""
    patches.wrap(paddle, "load", _on_cpu)
    for name in names.TORCH_READER_USERS:
        if hasattr(module := sys.modules.get(name), names.TORCH_READER):
            patches.wrap(module, names.TORCH_READER, _on_cpu)
    read_safetensors_to_host(patches)
    flex_loading.load_by_tensor(patches)


def read_safetensors_to_host(patches: Patches) -> None:
    """paddleformers makes each tensor of a file on the current device, even where it is asked for host tensors."""

    def read(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if inspect.signature(original).bind(*args, **kwargs).arguments.get("quantization_linear_list"):
            return original(*args, **kwargs)  # it quantizes each as it comes, which only the device can
        return _on_cpu(original, *args, **kwargs)

    if hasattr(module := sys.modules.get(names.FORMERS_MODELS), names.SAFETENSORS_READER):
        patches.wrap(module, names.SAFETENSORS_READER, read)


def _on_cpu(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    with _turn, devices.using("cpu"):
        return original(*args, **kwargs)
