"""The private steps of the trainer's `_save_checkpoint`."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import paddle

from trainer_plugins.compat.optimizers import replaced

SAVE_CHECKPOINT = "_save_checkpoint"


def is_in_background(args: Any) -> bool:
    options = getattr(args, "unified_checkpoint_config", None) or ""
    return (
        getattr(args, "use_async_save", False)
        or "async_save" in options
        or getattr(args, "enable_zero_cost_checkpoint", False)
    )


def without_rotation(trainer: Any) -> AbstractContextManager[None]:
    return replaced(trainer, _rotate_checkpoints=lambda *args, **kwargs: None)


def rotate(trainer: Any) -> None:
    """Deletes the checkpoints beyond `--save_total_limit`."""
    trainer._rotate_checkpoints(use_mtime=True, output_dir=trainer.args.output_dir)


def rewrite_paths(trainer: Any, checkpoint: Path) -> None:
    """Writes the two files again that hold the output folder's path."""
    if (state := checkpoint / "trainer_state.json").exists():
        trainer.state.save_to_json(str(state))
    if (state := checkpoint / "trainer_state.bin").exists():  # paddleformers' form of it
        trainer.state.save(str(state))
    if (args := checkpoint / "training_args.bin").exists():
        paddle.save(trainer.args, str(args))


def last_checkpoint(args: Any) -> str | None:
    """None also leaves the choice to the trainer where a checkpoint may still be being written."""
    steps = [int(name) for path in Path(args.output_dir).glob("checkpoint-*") if (name := path.name[11:]).isdigit()]
    return str(Path(args.output_dir, f"checkpoint-{max(steps)}")) if steps and not is_in_background(args) else None
