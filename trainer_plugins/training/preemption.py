"""On SIGTERM, a job that saves checkpoints goes on to where one resumes exactly, saves it, and dies of the signal.

Note [Where a run can resume]
The stock trainer works out its place from the number of steps alone. With 5 batches an epoch and 2 a step, a checkpoint
of step 2 resumes at the second epoch. That skips the first epoch's evaluation, and its fifth batch, whose gradient
would have joined step 3. So a run never stops right after an epoch's last step. It stops once the epoch has ended, or,
if batches were left over, after the next step.
"""

import atexit
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_plugins.compat import names
from trainer_plugins.compat.native import sigterm
from trainer_plugins.compat.paddle.callers import Caller
from trainer_plugins.compat.trainers import background_saves, progress, saves
from trainer_plugins.compat.trainers.progress import Progress
from trainer_plugins.compat.trainers.trainer_types import State
from trainer_plugins.foundation.log import logger
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.parallel.losses import LostRank
from trainer_plugins.parallel.votes import Votes
from trainer_plugins.training import bookmarks, saving
from trainer_plugins.training.bookmarks import Bookmark
from trainer_plugins.training.run import run_of

_WATCH_SECONDS = 0.2
_current: list["_Preemption"] = []  # at most one: a process has one handler


def begin(loop: Caller | None) -> None:
    """From `on_train_begin`, of any number of callbacks."""
    for earlier in _current[:]:
        if earlier.is_over() or (loop and earlier.trainer is loop.owner and not earlier.is_of(loop.owner.state)):
            earlier.end()
    if loop and not _current and (place := progress.of_caller()):
        is_resumed = place.resumed_from and loop.owner.state.global_step
        bookmark = bookmarks.read(Path(str(place.resumed_from))) if is_resumed else None
        if bookmark or saves.are_scheduled(loop.owner.args):
            _current.append(_Preemption(loop, place, bookmark))


def end(state: State) -> None:
    """The `train` that has this state is over."""
    for one in _current[:]:
        if one.is_of(state):
            one.end()


class _Preemption:
    def __init__(self, loop: Caller, place: Progress, bookmark: Bookmark | None) -> None:
        names.require(names.Feature.CHECKPOINTS)
        self.trainer = trainer = loop.owner
        self._loop, self._place, self._state, self._process = loop, place, trainer.state, os.getpid()
        self._patches, self._ending, self._has_ended = Patches(), threading.RLock(), threading.Event()
        self._step = self._state.global_step  # the last that has ended
        self._is_saved = self._is_asked = self._has_begun = False
        self._epoch_start: tuple[Any, ...] = ()
        self.bookmark = bookmark
        if self.bookmark:
            progress.load_generators_once(trainer, self._patches)
            if self.bookmark.finished_of == self._state.max_steps:
                place.skip_all_epochs()
        self._saves = saves.are_scheduled(trainer.args)
        self._patches.wrap(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin)
        if self._saves:
            self._listen()
        threading.Thread(target=self._watch, name="preemption", daemon=True).start()

    def is_of(self, state: object) -> bool:
        return state is self._state

    def is_over(self) -> bool:
        return self._process != os.getpid() or not self._loop.is_running()

    def end(self) -> None:
        with self._ending:
            self._has_ended.set()
            if self._process == os.getpid():
                self._patches.undo()
            if self in _current:
                _current.remove(self)

    def _listen(self) -> None:
        try:
            self._votes = Votes()
        except LostRank as error:
            logger.warning("SIGTERM will end this job with no checkpoint: its ranks cannot agree on one. %s", error)
            return
        self._listener, self._writers = sigterm.Listener(), background_saves.Writers(self.trainer)
        if not self._listener.listen():
            logger.info("SIGTERM has a handler of the program's own, so trainer_plugins saves no checkpoint on it.")
        atexit.register(self.end)  # before `multiprocessing` dismisses its workers, with that signal
        for undo in (self._votes.close, self._listener.stop, lambda: atexit.unregister(self.end)):
            self._patches.also(undo)
        self._patches.wrap(self.trainer.callback_handler, "on_save", self._on_save)
        progress.after_step_or_epoch(self.trainer, self._stop_if_asked, self._patches)

    def _watch(self) -> None:
        """No callback hears of an exception, after which the signal has to kill again."""
        while not self._has_ended.wait(_WATCH_SECONDS):
            if self.is_over():
                self.end()

    def _on_epoch_begin(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        if not self._has_begun:
            self._has_begun = True
            if self._saves and not ((run := run_of(self.trainer.optimizer)) and run.loop):
                saving.keep_checkpoints_whole(self.trainer, self._patches)
            if self.bookmark and self._place.resumed_from:
                if self.bookmark.is_between_epochs:
                    progress.load_generators(self.trainer, self._place.resumed_from)
                self.bookmark.restore_generators()
        self._epoch_start = bookmarks.generators_now()
        return original(*args, **kwargs)

    def _on_save(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        self._is_saved = True
        return original(*args, **kwargs)

    def _stop_if_asked(self) -> None:
        ends_epoch, self._step = self._step == self._state.global_step, self._state.global_step
        is_saved, self._is_saved = self._is_saved, False
        self._listener.listen()
        self._is_asked = self._is_asked or self._votes.has_any(self._listener.has_heard)
        if self._is_asked and self._may_stop(ends_epoch=ends_epoch):
            self._save(is_saved=is_saved, ends_epoch=ends_epoch)
            self._votes.has_any(True)  # the launcher kills the other ranks once one has died
            sigterm.die()

    def _may_stop(self, *, ends_epoch: bool) -> bool:
        """See Note [Where a run can resume]."""
        control, batches, steps = self.trainer.control, self._place.batches_an_epoch, self._place.steps_an_epoch
        if control.should_training_stop:
            return ends_epoch
        if not ends_epoch:
            return self._step % steps != 0
        if batches and batches % self.trainer.args.gradient_accumulation_steps and steps == 1:
            logger.warning(
                "Each epoch has one step and some batches left over, whose gradients no checkpoint holds. The resumed "
                "run will lack those of this epoch."
            )
            return True
        return bool(batches and batches % self.trainer.args.gradient_accumulation_steps == 0)

    def _save(self, *, is_saved: bool, ends_epoch: bool) -> None:
        trainer = self.trainer
        logger.warning("SIGTERM: saving a checkpoint of step %d. A second signal stops the job at once.", self._step)
        finished_of = self._state.max_steps if trainer.control.should_training_stop else None
        if not (self._writers.finish() and is_saved):
            with background_saves.turned_off(trainer.args):
                saves.save_checkpoint(trainer)
        is_between = ends_epoch and self._step % self._place.steps_an_epoch == 0
        generators = bookmarks.generators_now() if is_between else self._epoch_start
        checkpoint = saves.current_checkpoint(trainer)
        bookmark = Bookmark(generators, is_between, finished_of)
        bookmarks.write(checkpoint, bookmark, is_writer=trainer.args.local_process_index == 0)
        logger.warning("SIGTERM: saved. Go on with --resume_from_checkpoint %s", checkpoint)
