"""Saving while our step runs: in little memory, and so that a checkpoint appears whole or not at all."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_plugins.checkpoint import flex_checkpoints, intact, overwriting, piecewise
from trainer_plugins.compat import names
from trainer_plugins.compat.native import sigterm
from trainer_plugins.compat.paddle import collectives
from trainer_plugins.compat.trainers import saves, trainers
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer, Arguments
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.groups import housing
from trainer_plugins.streaming import placing
from trainer_plugins.training import bookmarks
from trainer_plugins.training.run import Run

_UNFINISHED = ".unfinished-checkpoint"


class Saver:
    """Any callback may ask for a save, after ours have seen the event. So this wraps the trainer's own methods."""

    def __init__(self, trainer: AnyTrainer, run: Run) -> None:
        names.require(names.Feature.CHECKPOINTS)  # now, and not at the first save
        self._trainer, self._run = trainer, run
        run.until_the_end.wrap(trainer, "save_model", self._save_model)
        saves.around_stock_save(trainer, trainers.stock_class(trainer), self._save_checkpoint, run.until_the_end)
        flex_checkpoints.save_weights_where_they_are(trainer, Patches())  # for good: streamed weights outlast the run

    def _save_model(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        leave_files_in_the_way(self._trainer, *args, **kwargs)
        with self._run.saving(streams_state=False), piecewise.writing(self._trainer):
            return original(*args, **kwargs)

    def _save_checkpoint(self, save: Callable[[str], None]) -> None:
        trainer = self._trainer
        for record in self._run.before_save:
            record()
        # The model may have been loaded from a checkpoint that is now replaced, or deleted as too old.
        earlier = list(Path(trainer.args.output_dir).glob("checkpoint-*"))
        for model in (trainer.model, *trainers.other_models(trainer)) if earlier else ():
            housing.leave_files(placing.host_copies(model), earlier)
        with self._run.saving(streams_state=piecewise.is_possible(trainer)), piecewise.writing(trainer):
            _WholeCheckpoints(trainer).save(save)


class _WholeCheckpoints:
    def __init__(self, trainer: AnyTrainer) -> None:
        self._trainer = trainer

    def save(self, save: Callable[[str], None]) -> None:
        if saves.is_in_background(self._trainer.args):  # its files are still being written when the method returns
            with saves.keeping_two(self._trainer.args):
                save("")
        else:
            self._save_then_rename(save)

    def _save_then_rename(self, save: Callable[[str], None]) -> None:
        """The stock trainer would resume from half a checkpoint, and count it when it deletes old ones."""
        trainer, state = self._trainer, self._trainer.state
        best, best_metric = state.best_model_checkpoint, state.best_metric
        self._on_each_machine(self._discard)  # what a run that was killed has left
        try:
            with saves.without_rotation(trainer):
                save(_UNFINISHED)
        except BaseException:
            state.best_model_checkpoint, state.best_metric = best, best_metric
            self._discard()
            raise
        if state.best_model_checkpoint != best:
            state.best_model_checkpoint = os.path.join(trainer.args.output_dir, Path(state.best_model_checkpoint).name)
        self._on_each_machine(self._publish)
        self._on_each_machine(lambda: saves.rotate(trainer))

    def _discard(self) -> None:
        for folder in saves.folders(self._trainer.args):
            shutil.rmtree(folder / _UNFINISHED, ignore_errors=True)

    def _publish(self) -> None:
        for folder in saves.folders(self._trainer.args):
            for saved in list((folder / _UNFINISHED).glob("*")):
                final = folder / saved.name
                if saved.name.endswith(f"checkpoint-{self._trainer.state.global_step}"):
                    saves.rewrite_state(self._trainer, saved)
                    _replace(final, saved)
                else:  # a subclass has written it beside the checkpoint
                    _merge(saved, final)
        self._discard()

    def _on_each_machine(self, action: Callable[[], None]) -> None:
        """First on rank 0, which on a shared file system leaves the other machines nothing to do."""
        flags = self._trainer.args
        for acts in (flags.process_index == 0, flags.process_index > 0 and flags.local_process_index == 0, False):
            if collectives.world_size() > 1:
                collectives.world().numbers(0)  # a barrier
            if acts:
                action()


def keep_checkpoints_whole(trainer: AnyTrainer, patches: Patches) -> None:
    """For a trainer with no `Saver`, whose flags leave the optimizer's step alone."""
    saves.around_stock_save(trainer, trainers.stock_class(trainer), _WholeCheckpoints(trainer).save, patches)


def last_checkpoint(args: Arguments) -> str | None:
    """The latest that is whole. None leaves the choice to the trainer, as where each machine has only its own part."""
    found = saves.checkpoints(args)
    if saves.is_in_background(args):
        return next(map(str, filter(intact.is_finished, found)), None)
    return str(found[0]) if found else None


def leave_files_in_the_way(trainer: AnyTrainer, output_dir: str | None = None, *_: object, **__: object) -> None:
    """Before `save_model`, whose arguments these are. Adapters have file names of their own."""
    if overwriting.is_pretrained(trainer.model):
        for model in (trainer.model, *trainers.other_models(trainer)):
            housing.leave_files(placing.host_copies(model), [Path(output_dir or trainer.args.output_dir)])


def _replace(final: Path, saved: Path) -> None:
    """Files that `final` already has stay, unless the checkpoint has one of their name."""
    if final.exists():

        def superseded(folder: str, files: list[str]) -> list[str]:
            new = saved / Path(folder).relative_to(final)
            return [name for name in files if name == bookmarks.FILE or (new / name).is_file()]

        shutil.copytree(final, saved, symlinks=True, ignore=superseded, dirs_exist_ok=True)
        os.utime(saved)  # old checkpoints are deleted by their times
    with sigterm.held_back():  # between the two there is no checkpoint of this step
        if final.exists():
            final.rename(saved.with_name("replaced"))
        saved.rename(final)


def _merge(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for entry in list(source.iterdir()):
            _merge(entry, target / entry.name)
    else:
        source.replace(target)
