"""Chooses a step to record, and then says what limits the job and writes the trace."""

from collections.abc import Callable
from typing import Any

from trainer_plugins.compat.paddle import collectives, devices
from trainer_plugins.compat.paddle.callers import Caller
from trainer_plugins.compat.trainers import trainers
from trainer_plugins.foundation import host_limits
from trainer_plugins.foundation.log import logger
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.planning import verdict
from trainer_plugins.planning.remedies import Job, remedies
from trainer_plugins.planning.timeline import BETWEEN, STEP, Timeline
from trainer_plugins.streaming import placing
from trainer_plugins.training.recording import Recording
from trainer_plugins.training.run import Run
from trainer_plugins.training.trace_file import TraceFile

Original = Callable[..., Any]

# At one placement, before the watched step. They compile, try micro-batches, and decide whether to split the update.
SETTLING_STEPS = 4
_MOST_STEPS = 20  # that are let pass where the placement keeps changing
_ON_RANKS = " Waiting for other ranks counts as the time of the card or of Python."


class Watch:
    """A step lasts from the end of one `on_step_begin` to that of the next, or until an evaluation, a save or an epoch.

    It wraps the trainer's events, and so comes after all callbacks, any of which may move the run or ask for a save.
    With a trace, every step up to the watched one is written, since any may turn out to be the last.
    """

    def __init__(self, loop: Caller, run: Run, trace: TraceFile | None) -> None:
        self._loop, self._run, self._trace = loop, run, trace
        self._recording: Recording | None = None
        self._placement = run.placement
        self._steps = self._settled = 0  # that have ended: in all, and at this placement
        self._is_watched = self._has_ended = self._is_over = False
        self._patches, handler = Patches(), loop.owner.callback_handler
        self._patches.wrap(handler, "on_step_begin", self._on_step_begin)
        self._patches.wrap(handler, "on_optimizer_begin", self._on_optimizer_begin)
        self._patches.wrap(handler, "on_step_end", self._on_step_end)
        self._patches.wrap(handler, "on_epoch_end", self._on_epoch_end)
        run.until_the_end.also(self._close)

    def _on_step_begin(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        if not self._loop.is_running():  # an exception has ended it, and this is another call of `train`
            self._close()
        self._end_recording()
        if self._run.placement != self._placement:
            self._placement, self._settled = self._run.placement, 0
        is_due = self._settled >= SETTLING_STEPS or self._steps >= _MOST_STEPS
        self._is_watched, self._has_ended = is_due and not self._run.is_being_measured, False
        if not self._is_over and (self._is_watched or self._trace):
            self._recording = Recording(self._run.link, self._loop.is_running)
        return control

    def _on_optimizer_begin(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._recording:
            self._recording.begin(STEP)
        return original(*args, **kwargs)

    def _on_step_end(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._recording:
            self._recording.begin(BETWEEN)
        control = original(*args, **kwargs)
        self._steps, self._settled, self._has_ended = self._steps + 1, self._settled + 1, True
        if control.should_evaluate or control.should_save or control.should_training_stop or control.should_epoch_stop:
            self._end_recording()
        return control

    def _on_epoch_end(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._end_recording()
        return original(*args, **kwargs)

    def _end_recording(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        try:
            timeline = recording.finish()
        except Exception as error:  # a runtime need not have these queries, and training can do without
            logger.warning("This device cannot be watched, so what limits the job is not known: %s", error)
            return self._close()
        if not self._has_ended:
            return
        if self._trace:
            self._trace.write(timeline, self._loop.owner.state.global_step)
        if self._is_watched and self._run.placement == self._placement:
            if self._run.link.remote:
                self._say(timeline)
            self._close()

    def _say(self, timeline: Timeline) -> None:
        try:
            found = verdict.judge(timeline, remedies(self._job()))
        except verdict.Unclear as reason:
            logger.info("What limits the job is not known, because %s.", reason)
        else:
            logger.info(verdict.words(found) + _ON_RANKS * (collectives.world_size() > 1), extra={"verdict": found})

    def _job(self) -> Job:
        run, args, peak = self._run, self._loop.owner.args, devices.peak_bytes()
        plan, trainer = run.current_blueprint().plan, self._loop.owner
        planned = {spec.name for spec in plan.specs}
        copies = [
            copy for model in (trainer.model, *trainers.other_models(trainer)) for copy in placing.host_copies(model)
        ]
        return Job(
            plan=plan,
            batch_size=args.per_device_train_batch_size,
            micro_batches=args.gradient_accumulation_steps,
            recompute=bool(getattr(args, "recompute", False)),
            is_automatic=run.cache is not None,
            device_room=(run.placement.room or 0) - peak,
            passes_bytes=peak - devices.live_bytes(),
            host_room=host_limits.memory().available // host_limits.local_ranks(),
            other_streamed_bytes=sum(copy.size for copy in copies if copy.tensor.name not in planned),
        )

    def _close(self) -> None:
        if self._is_over:
            return
        self._is_over, self._has_ended = True, False
        self._end_recording()
        self._patches.undo()
        if self._trace:
            self._trace.announce()
