"""The trainer's classes, and the little of it that is private."""

from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments, integrations

__all__ = ["Trainer", "TrainerCallback", "TrainingArguments"]


def register_integration(name: str, callback: Any) -> None:
    """A trainer whose `args.report_to` holds `name` then adds `callback` by itself."""
    integrations.INTEGRATION_TO_CALLBACK[name] = callback


def move_scaler_to_device(trainer: Any) -> None:
    if trainer.do_grad_scaling and trainer.scaler.is_enable():
        trainer.scaler._scale = paddle.to_tensor(trainer.scaler._scale.numpy())
