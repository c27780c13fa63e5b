"""The processes with which the trainers write checkpoints asynchronously."""

from contextlib import AbstractContextManager

from trainer_plugins.compat.paddle.optimizers import replaced
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer, Arguments

_UNIFIED = "async_save"


def turned_off(args: Arguments) -> AbstractContextManager[None]:
    options = getattr(args, "unified_checkpoint_config", None) or ""
    others = options.replace(_UNIFIED, "") if isinstance(options, str) else [it for it in options if it != _UNIFIED]
    return replaced(args, use_async_save=False, unified_checkpoint_config=others)


class Writers:
    def __init__(self, trainer: AnyTrainer) -> None:
        self._trainer, self._saver = trainer, getattr(trainer, "_async_optimizer_saver", None)
        # A pool replaces a process that a signal has killed, and then never ends the task that it had.
        self._processes = list(self._saver.pool._pool) if self._saver else []

    def finish(self) -> bool:
        """Waits for them, and says whether the last checkpoint is sure to be whole, alike on all ranks."""
        if _UNIFIED in (getattr(self._trainer.args, "unified_checkpoint_config", None) or ""):
            self._trainer.unified_checkpoint_handler.unlink_shared_memory()
        result = self._saver and self._saver.result
        while result and not result.ready() and all(process.is_alive() for process in self._processes):
            result.wait(0.1)
        return self._saver is None
