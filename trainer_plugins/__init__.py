"""Optimizer offload, flattening and data parallelism for PaddleNLP's Trainer, one flag each."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer_plugins.arguments import TrainingArguments
    from trainer_plugins.callbacks.auto_dp import AutoDPCallback
    from trainer_plugins.callbacks.flatten import NpuFlattenCallback
    from trainer_plugins.callbacks.offload import OffloadCallback
    from trainer_plugins.step.attachment import in_auto_dp_mode
    from trainer_plugins.step.data_parallel import sharded_data_parallel
    from trainer_plugins.trainer import Trainer, TrainerMixin

__all__ = [
    "AutoDPCallback",
    "NpuFlattenCallback",
    "OffloadCallback",
    "Trainer",
    "TrainerMixin",
    "TrainingArguments",
    "in_auto_dp_mode",
    "sharded_data_parallel",
]

_MODULES = {
    "AutoDPCallback": "callbacks.auto_dp",
    "in_auto_dp_mode": "step.attachment",
    "sharded_data_parallel": "step.data_parallel",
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
