"""The private steps of the trainer's `_save_checkpoint`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from pathlib import Path
from types import FunctionType
from typing import Any

from trainer_plugins.compat.paddle.optimizers import replaced
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer, Arguments
from trainer_plugins.foundation.patches import Patches

SAVE_CHECKPOINT = "_save_checkpoint"
_PREFIX = "PREFIX_CHECKPOINT_DIR"
_STATES = ("trainer_state.json", "trainer_state.bin")  # the second is paddleformers' form of it


def are_scheduled(args: Arguments) -> bool:
    """Whether the loop saves checkpoints by itself. paddleformers leaves its zero-cost ones to a callback."""
    strategy = getattr(args.save_strategy, "value", args.save_strategy)
    is_due = strategy == "epoch" or (strategy == "steps" and args.save_steps > 0)
    return is_due and not getattr(args, "enable_zero_cost_checkpoint", False)


def save_checkpoint(trainer: AnyTrainer) -> None:
    """As the loop does, with no new metrics."""
    trainer._save_checkpoint(trainer.model_wrapped, metrics=None)
    trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


def current_checkpoint(trainer: AnyTrainer) -> Path:
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")


def is_in_background(args: Arguments) -> bool:
    options = getattr(args, "unified_checkpoint_config", None) or ""
    return (
        getattr(args, "use_async_save", False)
        or "async_save" in options
        or getattr(args, "enable_zero_cost_checkpoint", False)
    )


def around_stock_save(
    trainer: AnyTrainer, stock: type[AnyTrainer], wrapper: Callable[..., None], patches: Patches
) -> None:
    """Makes `wrapper(save)` the stock `_save_checkpoint` of one trainer, below any override of it.

    `save(folder)` runs the stock method with the checkpoint in that folder of `output_dir`, and `output_dir` as it is.
    """

    @wraps(stock._save_checkpoint)
    def save_checkpoint(self: AnyTrainer, *args: Any, **kwargs: Any) -> None:
        def save(folder: str) -> None:
            method = stock._save_checkpoint
            names = method.__globals__ | {_PREFIX: str(Path(folder, method.__globals__[_PREFIX]))}
            FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)(self, *args, **kwargs)

        wrapper(save)

    own = type(trainer)
    below = type(stock.__name__, (stock,), {SAVE_CHECKPOINT: save_checkpoint, "__module__": stock.__module__})
    trainer.__class__ = below if own is stock else type(own.__name__, (own, below), {"__module__": own.__module__})
    patches.also(lambda: setattr(trainer, "__class__", own))


def without_rotation(trainer: AnyTrainer) -> AbstractContextManager[None]:
    return replaced(trainer, _rotate_checkpoints=lambda *args, **kwargs: None)


def keeping_two(args: Arguments) -> AbstractContextManager[None]:
    """For a save in the background, after which old checkpoints are deleted while the new one is half written."""
    return replaced(args, save_total_limit=2 if args.save_total_limit == 1 else args.save_total_limit)


def rotate(trainer: AnyTrainer) -> None:
    """Deletes the checkpoints beyond `--save_total_limit`."""
    for folder in folders(trainer.args):
        trainer._rotate_checkpoints(use_mtime=True, output_dir=str(folder))


def folders(args: Arguments) -> list[Path]:
    """Where a checkpoint's own folder is made: for its files, and for the signals that they are written."""
    return [
        Path(name)
        for name in dict.fromkeys([args.output_dir, getattr(args, "output_signal_dir", None) or args.output_dir])
    ]


def rewrite_state(trainer: AnyTrainer, checkpoint: Path) -> None:
    """Writes the file again that holds the path of the best checkpoint."""
    if (state := checkpoint / _STATES[0]).exists():
        trainer.state.save_to_json(str(state))
    if (state := checkpoint / _STATES[1]).exists():
        trainer.state.save(str(state))


def checkpoints(args: Arguments) -> list[Path]:
    """Those in `output_dir`, the latest first."""
    saved = [path for path in Path(args.output_dir).glob("checkpoint-*") if any((path / n).exists() for n in _STATES)]
    steps = {int(step): path for path in saved if (step := path.name.removeprefix("checkpoint-")).isdigit()}
    return [steps[step] for step in sorted(steps, reverse=True)]
