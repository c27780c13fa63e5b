"""The trainer's classes, and the little of it that is private."""

from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments, integrations

from trainer_plugins.compat import callers, checkpoints
from trainer_plugins.patches import Patches

__all__ = ["Trainer", "TrainerCallback", "TrainingArguments"]


SAVING_METHODS = ("_save_checkpoint", "save_model")


def register_integration(name: str, callback: Any) -> None:
    """A trainer whose `args.report_to` holds `name` then adds `callback` by itself."""
    integrations.INTEGRATION_TO_CALLBACK[name] = callback


def calling(state: Any) -> Any:
    """The trainer that is calling a callback with `state`, or None if other code is."""
    return callers.find(lambda owner: isinstance(owner, Trainer) and vars(owner).get("state") is state)


def saved_parameters(model: Any) -> dict[str, Any]:
    """By their keys in a checkpoint. A model with adapters saves only those."""
    return getattr(model, "get_trainable_state_dict", model.state_dict)()


def stream_unified_saves(trainer: Any, patches: Patches, limit: int) -> None:
    def save(_: Any, model: Any, optimizer: Any, folder: str, *others: Any) -> None:
        checkpoints.write_unified_optimizer(Path(folder), optimizer.state_dict(), saved_parameters(model), limit)

    args = trainer.args
    # On one rank the stock trainer ignores its options for unified checkpoints.
    has_options = args.world_size > 1 and (
        any(args.unified_checkpoint_config) or getattr(args, "ckpt_quant_stage", "O0") != "O0"
    )
    if getattr(args, "unified_checkpoint", False) and not args.use_hybrid_parallel and not has_options:
        patches.wrap(trainer.unified_checkpoint_handler, "save_unified_optimizer", save)


def load_optimizer_to_host(trainer: Any, folder: Path) -> None:
    """What `_load_optimizer_and_scheduler` does, with no tensor on the device."""
    schedule = paddle.load(str(folder / "scheduler.pdparams"))
    state = checkpoints.read_optimizer(folder, saved_parameters(trainer.model))
    trainer.optimizer.set_state_dict({"LR_Scheduler": schedule, **state})
    trainer.lr_scheduler.set_state_dict(schedule)
    if trainer.do_grad_scaling and (folder / "scaler.pdparams").exists():
        trainer.scaler.load_state_dict(paddle.load(str(folder / "scaler.pdparams"), return_numpy=True))
