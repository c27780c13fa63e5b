"""The trainer's classes, and the little of it that is private."""

from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments, integrations

from trainer_plugins.compat import callers, checkpoints

__all__ = ["Trainer", "TrainerCallback", "TrainingArguments"]


SAVING_METHODS = ("_save_checkpoint", "save_model")


def register_integration(name: str, callback: Any) -> None:
    """A trainer whose `args.report_to` holds `name` then adds `callback` by itself."""
    integrations.INTEGRATION_TO_CALLBACK[name] = callback


def calling(state: Any) -> Any:
    """The trainer that is calling a callback with `state`, or None if other code is."""
    return callers.find(lambda owner: isinstance(owner, Trainer) and vars(owner).get("state") is state)


def load_optimizer_to_host(trainer: Any, folder: Path) -> None:
    """What `_load_optimizer_and_scheduler` does, with no tensor on the device."""
    schedule = paddle.load(str(folder / "scheduler.pdparams"))
    state = checkpoints.read_optimizer(folder, trainer.model.state_dict())
    trainer.optimizer.set_state_dict({"LR_Scheduler": schedule, **state})
    trainer.lr_scheduler.set_state_dict(schedule)
    if trainer.do_grad_scaling and (folder / "scaler.pdparams").exists():
        trainer.scaler.load_state_dict(paddle.load(str(folder / "scaler.pdparams"), return_numpy=True))
