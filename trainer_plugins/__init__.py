"""Optimizer offload, flattening and data parallelism for PaddleNLP's Trainer, one flag each."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer_plugins.arguments import TrainingArguments
    from trainer_plugins.callbacks.flatten import NpuFlattenCallback
    from trainer_plugins.callbacks.offload import OffloadCallback
    from trainer_plugins.trainer import Trainer, TrainerMixin

__all__ = ["NpuFlattenCallback", "OffloadCallback", "Trainer", "TrainerMixin", "TrainingArguments"]

_MODULES = {
    "NpuFlattenCallback": "callbacks.flatten",
    "OffloadCallback": "callbacks.offload",
    "Trainer": "trainer",
    "TrainerMixin": "trainer",
    "TrainingArguments": "arguments",
}


def __getattr__(name: str) -> Any:
    # Importing the trainer takes ten seconds, so it waits until a name needs it.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
