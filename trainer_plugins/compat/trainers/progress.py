"""Where the stock trainer's loop stands, and where a resumed one begins."""

import ctypes
import sys
from collections.abc import Callable
from types import FrameType

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import callers
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.patches import Patches


class Progress:
    """Of the loop that is calling `on_train_begin`."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, variables = frame, frame.f_locals
        self.resumed_from: str | None = variables["resume_from_checkpoint"]
        self.batches_an_epoch: int | None = variables["len_dataloader"]
        self.steps_an_epoch: int = variables["num_update_steps_per_epoch"]

    def skip_all_epochs(self) -> None:
        """The loop looks for its end only after a step, so it would take one too many from a last checkpoint."""
        variables = self._frame.f_locals
        variables["epochs_trained"] = variables["num_train_epochs"]
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), 0)


def of_caller() -> Progress | None:
    """None if a subclass has a loop of its own."""
    frame: FrameType | None = sys._getframe()
    while frame and not callers.in_training_loop(frame):
        frame = frame.f_back
    return Progress(frame) if frame else None


def after_step_or_epoch(trainer: AnyTrainer, action: Callable[[], None], patches: Patches) -> None:
    """Calls `action` at the end of each, once the loop has logged, evaluated and saved what was due."""

    def call(original: Callable[..., None], *args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        action()

    patches.wrap(trainer, names.AFTER_STEP, call)


def load_generators(trainer: AnyTrainer, checkpoint: str) -> None:
    trainer._load_rng_state(checkpoint)


def load_generators_once(trainer: AnyTrainer, patches: Patches) -> None:
    """paddleformers loads them again at the start of every later epoch."""
    calls = iter([True])
    patches.wrap(trainer, names.LOAD_GENERATORS, lambda load, checkpoint: next(calls, False) and load(checkpoint))
