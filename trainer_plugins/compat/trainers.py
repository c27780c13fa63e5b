"""The trainer's classes, and the little of it that is private."""

from pathlib import Path
from typing import Any

import paddle
from paddle.nn import Layer

from trainer_plugins.compat import callers, checkpoints, packages
from trainer_plugins.compat.callers import Caller
from trainer_plugins.compat.optimizers import AnyOptimizer
from trainer_plugins.compat.trainer_types import AnyTrainer, State
from trainer_plugins.patches import Patches

Trainer: Any = packages.in_use()[0].Trainer


class TrainerCallback(*(package.TrainerCallback for package in packages.in_use())):  # type: ignore[misc]
    """A callback for either trainer."""

    def on_save_hf(self, *args: Any, **kwargs: Any) -> None:
        """The one event that only paddleformers has."""


def calling(state: State) -> Caller | None:
    """The trainer that is calling a callback with `state`, or None if other code is."""
    kinds = tuple(packages.load(name).Trainer for name in packages.imported())
    return callers.find(lambda owner: isinstance(owner, kinds) and vars(owner).get("state") is state)


def late_divisor(trainer: AnyTrainer) -> int:
    """What the trainer divides `param.grad` by after the last backward pass, when it has not divided the loss."""
    is_formers = hasattr(trainer.args, "save_checkpoint_format")
    return trainer.args.gradient_accumulation_steps if is_formers or trainer._enable_delay_scale_loss() else 1


def saved_parameters(model: Layer) -> dict[str, Any]:
    """By their keys in a checkpoint. A model with adapters saves only those."""
    return getattr(model, "get_trainable_state_dict", model.state_dict)()


def stream_unified_saves(trainer: AnyTrainer, patches: Patches, limit: int) -> None:
    def save(_: Any, model: Layer, optimizer: AnyOptimizer, folder: str, *others: Any) -> None:
        checkpoints.write_unified_optimizer(Path(folder), optimizer.state_dict(), saved_parameters(model), limit)

    args = trainer.args
    # On one rank the stock trainer ignores its options for unified checkpoints.
    has_options = args.world_size > 1 and (
        any(args.unified_checkpoint_config or ()) or getattr(args, "ckpt_quant_stage", "O0") != "O0"
    )
    # paddlenlp 2.8 saves through a function of its module, which is not ours to replace.
    handler = getattr(trainer, "unified_checkpoint_handler", None)
    if handler and not args.use_hybrid_parallel and not has_options:
        patches.wrap(handler, "save_unified_optimizer", save)


def load_optimizer_to_host(trainer: AnyTrainer, folder: Path) -> None:
    """What `_load_optimizer_and_scheduler` does, with no tensor on the device."""
    schedule = paddle.load(str(folder / "scheduler.pdparams"))
    state = checkpoints.read_optimizer(folder, saved_parameters(trainer.model))
    trainer.optimizer.set_state_dict({"LR_Scheduler": schedule, **state})
    trainer.lr_scheduler.set_state_dict(schedule)
    if trainer.do_grad_scaling and (folder / "scaler.pdparams").exists():
        trainer.scaler.load_state_dict(paddle.load(str(folder / "scaler.pdparams"), return_numpy=True))
