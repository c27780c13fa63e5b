"""Saving while our step runs: shards are gathered first, and a checkpoint appears whole or not at all."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_plugins.compat import collectives, saves
from trainer_plugins.compat.trainer_types import AnyTrainer
from trainer_plugins.training.run import Run

_UNFINISHED = ".unfinished-checkpoint"


class Saver:
    """Any callback may ask for a save, after ours have seen the event. So this wraps the trainer's own methods."""

    def __init__(self, trainer: AnyTrainer, run: Run) -> None:
        self._trainer, self._run, self._inside = trainer, run, False
        run.until_the_end.wrap(trainer, saves.SAVE_CHECKPOINT, self._save_checkpoint)
        run.until_the_end.wrap(trainer, "save_model", self._save_model)

    def _save_model(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return original(*args, **kwargs)
        with self._run.saving(writes=saves.writes(self._trainer.args), state=False):
            return original(*args, **kwargs)

    def _save_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        flags, self._inside = self._trainer.args, True
        try:
            with self._run.saving(
                writes=saves.writes(flags), state=not getattr(flags, "ignore_save_lr_and_optim", False)
            ):
                if saves.is_in_background(flags):  # its files are still being written when the method returns
                    original(*args, **kwargs)
                else:
                    self._save_then_rename(lambda: original(*args, **kwargs))
        finally:
            self._inside = False

    def _save_then_rename(self, save: Callable[[], None]) -> None:
        """The stock trainer would resume from half a checkpoint, and count it when it deletes old ones."""
        trainer, flags = self._trainer, self._trainer.args
        folder, best = flags.output_dir, trainer.state.best_model_checkpoint
        best_metric, unfinished = trainer.state.best_metric, Path(folder, _UNFINISHED)
        self._on_each_machine(lambda: shutil.rmtree(unfinished, ignore_errors=True))  # of a run that was killed
        flags.output_dir = str(unfinished)
        try:
            with saves.without_rotation(trainer):
                save()
        except BaseException:
            trainer.state.best_model_checkpoint, trainer.state.best_metric = best, best_metric
            shutil.rmtree(unfinished, ignore_errors=True)
            raise
        finally:
            flags.output_dir = folder
        if trainer.state.best_model_checkpoint != best:
            trainer.state.best_model_checkpoint = str(Path(folder, Path(trainer.state.best_model_checkpoint).name))
        self._on_each_machine(lambda: self._rename(unfinished))
        self._on_each_machine(lambda: saves.rotate(trainer))

    def _rename(self, unfinished: Path) -> None:
        for saved in list(unfinished.glob("*")):
            saves.rewrite_paths(self._trainer, saved)
            final = unfinished.parent / saved.name
            if final.exists():  # of an earlier run
                final.rename(unfinished / "replaced")
            saved.rename(final)
        shutil.rmtree(unfinished, ignore_errors=True)

    def _on_each_machine(self, action: Callable[[], None]) -> None:
        """First on rank 0, which on a shared file system leaves the other machines nothing to do."""
        flags = self._trainer.args
        for acts in (flags.process_index == 0, flags.process_index > 0 and flags.local_process_index == 0, False):
            if collectives.world_size() > 1:
                collectives.world().numbers(0)  # a barrier
            if acts:
                action()
