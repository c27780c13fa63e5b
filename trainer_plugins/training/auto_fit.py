"""`--offload_auto`: measures a step at the safest placement, and then moves to the fastest that fits."""

import gc
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from trainer_plugins.compat.paddle import collectives, devices
from trainer_plugins.compat.trainers import trainers
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer, Arguments
from trainer_plugins.foundation import dtypes, host_limits
from trainer_plugins.foundation.log import logger, size_text
from trainer_plugins.planning import footprint
from trainer_plugins.planning.durations import Work
from trainer_plugins.planning.fitting import Batch, Choices, Fitting, Measurement, without_state
from trainer_plugins.planning.placement import Offload
from trainer_plugins.streaming import placing
from trainer_plugins.training import speed_probes
from trainer_plugins.training.batches import Lookahead, largest_of, size_of
from trainer_plugins.training.run import Run

T = TypeVar("T")
_COLUMNS = "  {:<17}{:>12}{:>12}{:>12}".format


class AutoFit:
    """The measured step is a step of the training itself, so measuring leaves no trace in it.

    A batch that may not fit sends the run back to the safest placement, where that batch is measured in turn.
    An evaluation that may not fit gets room until the next step.
    """

    def __init__(self, run: Run, choices: Choices, budget: int, trainer: AnyTrainer, *, is_limit: bool) -> None:
        """`is_limit` says that the user has set the budget. Otherwise it is what the card has, less a margin."""
        assert run.placement.offload
        self.run, self._choices, self._budget = run, choices, budget
        self._counts_on_rounds = False  # whether the choice would be another if micro-batches could not share a round
        self._is_limit, run.is_automatic = is_limit, True
        run.until_the_end.also(lambda: setattr(run, "is_automatic", False))
        self._other_models = trainers.other_models(trainer)
        self._safest = self._chosen = run.placement.offload
        self._lookahead = Lookahead(trainer.callback_handler.train_dataloader, run.until_the_end)
        self._fitting: Fitting | None = None  # None while a step is being measured
        self._batch = self._known_to_fit = Batch(1, 1)
        self._saved = self._excess = 0
        self._is_in_step = self._is_evaluating = False
        run.until_the_end.wrap(trainer, "evaluation_loop", self._evaluation_loop)
        run.until_the_end.wrap(trainer, "prediction_step", self._prediction_step)

    def before_step(self, args: Arguments) -> None:
        count = args.gradient_accumulation_steps
        batch = self._lookahead.largest(count)
        if self._is_in_step:  # the last epoch has left gradients over for this step, and a move would lose them
            return
        self._is_in_step = True
        if self._fitting and any(collectives.of_all_ranks(not self._still_fits(batch, self._fitting))):
            self._fitting, self._chosen = None, self._safest
        # An evaluation in the middle of this step could make no room for itself.
        may_need_room = self._chosen.flags() and trainers.evaluates_each_epoch(args)
        is_interrupted = may_need_room and any(collectives.of_all_ranks(self._lookahead.ends_within(count)))
        self._move(self._safest if is_interrupted else self._chosen)
        self.run.prepare()
        self.run.is_being_measured = self._fitting is None
        if self.run.is_being_measured:
            self._batch, self._saved = batch, 0
            gc.collect()  # or an earlier model's remains would count
            devices.restart_peak()

    def after_backward(self) -> None:
        if self.run.activations:
            self._saved = max(self._saved, self.run.activations.take_sent_bytes())

    def after_step(self, args: Arguments) -> None:
        was_measured, self.run.is_being_measured, self._is_in_step = self.run.is_being_measured, False, False
        if was_measured:
            self._choose(args)

    def after_training(self) -> None:
        """The state has only filled what room training left. The script's own evaluation may need that."""
        is_sharded = self.run.placement.level > 0  # each host would have to hold all of it for a moment
        if (current := self.run.placement.offload) and current.flags() and not is_sharded:
            self._move(without_state(current, self._safest))

    def _evaluation_loop(self, original: Callable[..., T], *args: object, **kwargs: object) -> T:
        """All ranks are in it, which a lone call of `prediction_step` does not promise."""
        self._is_evaluating = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_evaluating = False

    def _prediction_step(self, original: Callable[..., T], *args: object, **kwargs: object) -> T:
        current = self.run.placement.offload
        if self._is_evaluating and not self._is_in_step and self._fitting and current and current != self._safest:
            sizes = collectives.of_all_ranks(size_of([args, kwargs]))
            self._move(self._fitting.for_evaluating(largest_of(sizes), current, self._safest))
        return original(*args, **kwargs)

    def _still_fits(self, batch: Batch, fitting: Fitting) -> bool:
        if self.run.step and self.run.step.blueprint.is_outdated():
            return False
        if self._counts_on_rounds and self.run.keeps_stock_order:
            return False
        if self._chosen == self._safest:  # no placement makes more room, and a longer batch frees none
            return True
        if devices.reserved_bytes() > self._budget:
            devices.free_cache()
            if (excess := devices.reserved_bytes() - self._budget) > 0:
                self._excess += excess
                return False
        if batch.times(self._known_to_fit) <= 1:
            return True
        self._known_to_fit = batch
        return fitting.need(self._chosen, max(1, batch.times(fitting.measured.batch))) <= fitting.budget

    def _choose(self, args: Arguments) -> None:
        planned = self.run.prepare().blueprint.plan
        host_room = host_limits.memory().available // host_limits.local_ranks() + footprint.peak(planned).host
        own = self._measure(args), self._budget - self._excess, host_room
        measurements, budgets, host_rooms = zip(*collectives.of_all_ranks(own), strict=True)
        measured = max(measurements, key=lambda one: one.others + one.working + one.saved)
        self._fitting, self._known_to_fit = Fitting(planned, measured, min(budgets)), measured.batch
        chosen = one_by_one = self._fitting.fastest(self._choices, min(host_rooms), interleaves=False)
        if not self.run.keeps_stock_order and args.gradient_accumulation_steps > 1:
            chosen = self._fitting.fastest(self._choices, min(host_rooms), interleaves=True)
        self._counts_on_rounds = chosen != one_by_one
        self._chosen = chosen or self._safest
        logger.info(_table(self._fitting, self._chosen, self.run.placement.bucket_bytes))
        needed = footprint.stored(planned).device + measured.others + measured.working
        if chosen is None and needed > self._budget and self._is_limit:
            raise ValueError(
                f"--offload_device_memory allows {size_text(self._budget)}, and a step needs {size_text(needed)} with "
                "all offloaded that can be. Raise it, add --recompute, or use a smaller batch."
            )
        if chosen is None and needed > min(budgets):
            logger.warning(
                "--offload_auto: even this placement needs more than %s. Add --recompute, or use a smaller batch.",
                size_text(min(budgets)),
            )

    def _measure(self, args: Arguments) -> Measurement:
        run, peak = self.run, devices.recent_peak_bytes()
        planned, lasting = run.prepare().blueprint.plan, devices.live_bytes()
        largest = max(planned.specs, key=lambda spec: spec.size)
        tokens = self._batch.rows * self._batch.length
        models = [model for model in (run.model, *self._other_models) if model is not None]
        streamed = [spec for lane in (*planned.lanes, *planned.frozen) if lane.traits.visits for spec in lane.specs]
        in_plan = {spec.name for spec in streamed}
        return Measurement(
            batch=self._batch,
            others=max(0, lasting - footprint.stored(planned).device),
            returning=sum(one.size for m in models for one in placing.host_copies(m) if one.tensor.name not in in_plan),
            working=peak - lasting,
            saved=self._saved,
            hidden_state=tokens * min(largest.shape[-2:], default=1) * dtypes.itemsize(largest.dtype),
            work=Work(
                forward_flops=2 * tokens * sum(spec.size for spec in planned.specs),
                micro_batches=args.gradient_accumulation_steps,
                recompute=bool(getattr(args, "recompute", False)),
            ),
            speeds=speed_probes.speeds(run.link, tokens, min(largest.shape, default=1), largest.dtype),
        )

    def _move(self, offload: Offload) -> None:
        if offload == self.run.placement.offload:
            return
        for model in self._other_models if offload.parameters else ():
            placing.stream(model, self.run.link, replace(self.run.placement, offload=offload))
        self.run.relocate(offload)
        for model in () if offload.parameters else self._other_models:
            placing.to_device(model)


def _table(fitting: Fitting, offload: Offload, bucket_bytes: int) -> str:
    measured = fitting.measured
    kinds = footprint.by_kind(fitting.plan(offload))
    sent = measured.saved * offload.activations
    kinds["activations"] = footprint.Footprint(measured.working + measured.saved - sent, sent, 0)
    flags = offload.flags()
    flags += ["--optimizer_bucket_mb", f"{bucket_bytes / 2**20:g}"] * bool(flags)
    return "\n".join(
        [
            f"--offload_auto, for batches of {measured.batch.rows} by {measured.batch.length} within "
            f"{size_text(fitting.budget)}:",
            _COLUMNS("", "device", "host", "disk"),
            *(_COLUMNS(kind, *(size_text(size) if size else "-" for size in row)) for kind, row in kinds.items()),
            f"  The same with fixed flags: {shlex.join(flags)}" if flags else "  All of it fits on the device.",
        ]
    )
