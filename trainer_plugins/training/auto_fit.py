"""`--offload_auto`: measures a step at the safest placement, and then moves to the fastest that fits."""

import gc
import shlex
from collections.abc import Iterable, Sequence

from paddle.nn import Layer

from trainer_plugins import host
from trainer_plugins.compat import collectives, devices
from trainer_plugins.compat.trainer_types import Arguments
from trainer_plugins.log import logger, size_text
from trainer_plugins.passes import hosting
from trainer_plugins.planning import footprint
from trainer_plugins.planning.durations import Work
from trainer_plugins.planning.fitting import Batch, Choices, Fitting, Measurement
from trainer_plugins.planning.placement import Offload
from trainer_plugins.training import probes
from trainer_plugins.training.batches import Lookahead
from trainer_plugins.training.run import Run

_COLUMNS = "  {:<17}{:>12}{:>12}{:>12}".format


class AutoFit:
    """The measured step is a step of the training itself, so measuring leaves no trace in it.

    A batch that may not fit sends the run back to the safest placement, where that batch is measured in turn.
    """

    def __init__(
        self, run: Run, choices: Choices, budget: int, *, loader: Iterable[object], other_models: Sequence[Layer]
    ) -> None:
        assert run.placement.offload
        self.run, self._choices, self._budget, self._other_models = run, choices, budget, other_models
        self._safest = self._chosen = run.placement.offload
        self._lookahead = Lookahead(loader, run.until_the_end)
        self._fitting: Fitting | None = None  # None while a step is being measured
        self._batch = self._known_to_fit = Batch(1, 1)
        self._saved = self._excess = 0

    def before_step(self, args: Arguments) -> None:
        batch = self._lookahead.largest(args.gradient_accumulation_steps)
        if self._fitting and any(collectives.of_all_ranks(not self._still_fits(batch, self._fitting))):
            self._fitting, self._chosen = None, self._safest
        if self._chosen != self.run.placement.offload:
            self._move(self._chosen)
        self.run.prepare()
        if self._fitting is None:
            self._batch, self._saved = batch, 0
            gc.collect()  # or an earlier model's remains would count
            devices.restart_peak()

    def after_backward(self) -> None:
        if self.run.activations:
            self._saved = max(self._saved, self.run.activations.take_sent_bytes())

    def after_step(self, args: Arguments) -> None:
        if self._fitting is None:
            self._choose(args)

    def _still_fits(self, batch: Batch, fitting: Fitting) -> bool:
        if self.run.step and self.run.step.blueprint.is_outdated():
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
        host_room = host.memory().available // host.local_ranks() + footprint.peak(planned).host
        own = self._measure(args), self._budget - self._excess, host_room
        measurements, budgets, host_rooms = zip(*collectives.of_all_ranks(own), strict=True)
        measured = max(measurements, key=lambda one: one.others + one.working + one.saved)
        self._fitting, self._known_to_fit = Fitting(planned, measured, min(budgets)), measured.batch
        chosen = self._fitting.fastest(self._choices, min(host_rooms))
        self._chosen = chosen or self._safest
        logger.info(_table(self._fitting, self._chosen, self.run.placement.bucket_bytes))
        if chosen is None and footprint.stored(planned).device + measured.others + measured.working > min(budgets):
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
        streamed = [spec for lane in (*planned.lanes, *planned.frozen) if lane.traits.streamed for spec in lane.specs]
        in_plan = {spec.name for spec in streamed}
        evaluated = args.per_device_eval_batch_size / args.per_device_train_batch_size if args.do_eval else 1
        return Measurement(
            batch=self._batch,
            others=max(0, lasting - footprint.stored(planned).device),
            returning=sum(
                one.size for m in models for one in hosting.all_hosted(m) if one.params[0].name not in in_plan
            ),
            working=int((peak - lasting) * max(1, evaluated)),
            saved=self._saved,
            work=Work(
                forward_flops=2 * tokens * sum(spec.size for spec in planned.specs),
                micro_batches=args.gradient_accumulation_steps,
                recompute=bool(getattr(args, "recompute", False)),
            ),
            speeds=probes.speeds(run.link, tokens, min(largest.shape, default=1), largest.dtype),
        )

    def _move(self, offload: Offload) -> None:
        for model in self._other_models if offload.parameters else ():
            hosting.stream(model, self.run.link)
        self.run.relocate(offload)
        for model in () if offload.parameters else self._other_models:
            hosting.to_device(model)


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
