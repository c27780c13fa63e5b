"""Offload, flattening and data parallelism for PaddleNLP's Trainer, one flag each."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer_plugins.compat import versions as _versions

if TYPE_CHECKING:
    from trainer_plugins.access.whole import whole
    from trainer_plugins.arguments import ArgumentsMixin
    from trainer_plugins.callbacks.auto_dp import AutoDPCallback
    from trainer_plugins.callbacks.flatten import NpuFlattenCallback
    from trainer_plugins.callbacks.offload import OffloadCallback
    from trainer_plugins.converters.token_losses import loss_in_pieces
    from trainer_plugins.nlp import Trainer, TrainingArguments
    from trainer_plugins.streaming.building import on_host
    from trainer_plugins.trainer import TrainerMixin
    from trainer_plugins.training.plain_loop import offload, sharded_data_parallel
    from trainer_plugins.training.run import in_auto_dp_mode

__all__ = [
    "ArgumentsMixin",
    "AutoDPCallback",
    "NpuFlattenCallback",
    "OffloadCallback",
    "Trainer",
    "TrainerMixin",
    "TrainingArguments",
    "in_auto_dp_mode",
    "loss_in_pieces",
    "offload",
    "on_host",
    "sharded_data_parallel",
    "whole",
]

_MODULES = {
    "ArgumentsMixin": "arguments",
    "offload": "training.plain_loop",
    "AutoDPCallback": "callbacks.auto_dp",
    "in_auto_dp_mode": "training.run",
    "sharded_data_parallel": "training.plain_loop",
    "NpuFlattenCallback": "callbacks.flatten",
    "OffloadCallback": "callbacks.offload",
    "TrainerMixin": "trainer",
    "loss_in_pieces": "converters.token_losses",
    "on_host": "streaming.building",
    "whole": "access.whole",
}
_WITHOUT_TRAINER = ("access.", "converters.", "streaming.", "training.")
_TRAINER_MODULES = {"paddlenlp": "nlp", "paddleformers": "formers"}


def __getattr__(name: str) -> Any:
    # Importing the trainer takes ten seconds, so it waits until a name needs it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _versions.require_paddle()
    module = _MODULES.get(name) or _TRAINER_MODULES[_versions.require_trainer(*_TRAINER_MODULES)[0]]
    with _versions.naming_versions():
        found = getattr(import_module(f"{__name__}.{module}"), name)
    if module.startswith(_WITHOUT_TRAINER):  # whose import would give the warning
        _versions.warn_if_untested()
    return found
