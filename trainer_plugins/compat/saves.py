"""The private steps of the trainer's `_save_checkpoint`."""

from contextlib import AbstractContextManager
from pathlib import Path

import paddle

from trainer_plugins.compat.optimizers import replaced
from trainer_plugins.compat.trainer_types import AnyTrainer, Arguments

SAVE_CHECKPOINT = "_save_checkpoint"


def is_in_background(args: Arguments) -> bool:
    options = getattr(args, "unified_checkpoint_config", None) or ""
    return (
        getattr(args, "use_async_save", False)
        or "async_save" in options
        or getattr(args, "enable_zero_cost_checkpoint", False)
    )


def writes(args: Arguments) -> bool:
    """Whether this rank writes a part of a checkpoint. With paddleformers' flex format, all do."""
    return args.should_save or args.should_save_model_state


def without_rotation(trainer: AnyTrainer) -> AbstractContextManager[None]:
    return replaced(trainer, _rotate_checkpoints=lambda *args, **kwargs: None)


def rotate(trainer: AnyTrainer) -> None:
    """Deletes the checkpoints beyond `--save_total_limit`."""
    trainer._rotate_checkpoints(use_mtime=True, output_dir=trainer.args.output_dir)


def rewrite_paths(trainer: AnyTrainer, checkpoint: Path) -> None:
    """Writes the two files again that hold the output folder's path."""
    if (state := checkpoint / "trainer_state.json").exists():
        trainer.state.save_to_json(str(state))
    if (state := checkpoint / "trainer_state.bin").exists():  # paddleformers' form of it
        trainer.state.save(str(state))
    if (args := checkpoint / "training_args.bin").exists():
        paddle.save(trainer.args, str(args))


def last_checkpoint(args: Arguments) -> str | None:
    """None also leaves the choice to the trainer where a checkpoint may still be being written."""
    steps = [int(name) for path in Path(args.output_dir).glob("checkpoint-*") if (name := path.name[11:]).isdigit()]
    return str(Path(args.output_dir, f"checkpoint-{max(steps)}")) if steps and not is_in_background(args) else None
