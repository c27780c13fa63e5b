"""`--offload_auto`: measures a step at the safest placement, and then moves to the fastest that fits."""

import gc
import math
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from paddle.nn import Layer

from trainer_plugins.compat.paddle import collectives, devices, tensors
from trainer_plugins.compat.trainers import trainers
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation import dtypes, host_limits
from trainer_plugins.foundation.log import logger, size_text
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.memory.pages import Pager
from trainer_plugins.memory.pressure import Pressure
from trainer_plugins.planning import footprint
from trainer_plugins.planning.durations import Speeds, Work
from trainer_plugins.planning.fitting import Batch, Choices, Fitting, Measurement
from trainer_plugins.planning.placement import Offload
from trainer_plugins.runtime.keeping import Spares
from trainer_plugins.step.cache import Cache
from trainer_plugins.streaming import placing
from trainer_plugins.training import auto_record, long_sequences
from trainer_plugins.training.auto_record import Choice
from trainer_plugins.training.batches import largest_of, size_of
from trainer_plugins.training.run import Run

T = TypeVar("T")
_COLUMNS = "  {:<17}{:>12}{:>12}{:>12}".format
_PLAIN_SHARE = 0.25  # of the budget: the most that the weights of a job take, if its state fits beside them

# Note [The same choice]
# Where a parameter is updated shows in the last bit of the result. So the choice follows from shapes and bytes alone,
# with the speeds of a common card, and never from a clock. It is made once, and a checkpoint has it. A need that grows
# later changes no choice: see Note [Giving way].
SPEEDS = Speeds()


class AutoFit:
    """The measured step is a step of the training itself, so measuring leaves no trace in it."""

    def __init__(self, run: Run, choices: Choices, budget: int, trainer: AnyTrainer, *, is_limit: bool) -> None:
        """`is_limit` says that the user has set the budget. Otherwise it is what the card has, less a margin."""
        assert run.placement.offload
        self.run, self._choices, self._trainer, self._is_limit = run, choices, trainer, is_limit
        self._safest, self._pressure = run.placement.offload, Pressure(budget, is_limit=is_limit)
        pager = Pager(self._pressure, run.link, choices.most.directory, has_ram=self._safest.directory is None)
        self._cache = run.cache = Cache(pager, Spares(self._pressure))
        self._models = [trainer.model, *trainers.other_models(trainer)]
        self._choice: Choice | None = None  # None until a step has been measured
        self._measuring, self._batch, self._saved = Patches(), Batch(1, 1), 0
        self._has_begun = self._is_in_step = False
        run.until_the_end.also(self._measuring.undo)
        run.until_the_end.also(self._rest)
        run.before_save.append(self._record)

    def before_step(self) -> None:
        """It comes before the step is built, which for a resumed run is then done once."""
        if self._is_in_step:  # the last epoch has left gradients over for this step, and a move would lose them
            return
        job, self._is_in_step = self._job(), True
        if not self._has_begun:
            self._has_begun, self._choice = True, self._resume(job)
        if self._choice and self._choice.job != job:  # a parameter has been unfrozen
            self._choice = None
        self._cache.spares.drop()
        self._move(self._next() if self._choice else self._safest)

    def begin_step(self) -> None:
        """The step has been built."""
        run, spares = self.run, self._cache.spares
        spares.patience = 1 if self._choice else math.inf
        spares.are_lasting = self._choice is not None and not run.placement.offloads_parameters
        if run.activations:
            run.activations.yield_to(self._pressure)
        self._cache.pager.refill(reserve := self._choice.working if self._choice else 0)
        self._pressure.usual = max(reserve, self._pressure.budget // 8) if self._choice else self._pressure.budget
        for residency in filter(None, map(placing.residency_of, self._models)) if spares.are_lasting else ():
            spares.fill(residency.groups, reserve)
        self._pressure.look()
        if self._choice is None and not run.is_being_measured:
            run.is_being_measured, self._batch, self._saved = True, Batch(1, 1), 0
            self._measuring.wrap(self._trainer, "training_step", self._note_batch)
            gc.collect()  # or an earlier model's remains would count
            devices.restart_peak()

    def after_backward(self) -> None:
        self._pressure.look()
        if self.run.activations:
            self._saved = max(self._saved, self.run.activations.take_sent_bytes())

    def after_step(self) -> None:
        was_measured, self.run.is_being_measured, self._is_in_step = self.run.is_being_measured, False, False
        self._cache.spares.patience = 0
        if was_measured:
            self._measuring.undo()
            self._choice = self._choose()

    def _record(self) -> None:
        if self._choice:
            sizes = long_sequences.sizes_of(self._trainer)
            auto_record.write(self._trainer.state, replace(self._choice, offload=self._next()), sizes)

    def after_training(self) -> None:
        """The weights can go on giving way, to the script's own evaluation. With plenty of room they become plain."""
        size = sum(tensors.size(param) for model in self._models for param in model.parameters())
        streams = self._choice is None or self._next().parameters or self._pressure.has_given_way
        if not streams and size <= _PLAIN_SHARE * self._pressure.budget:
            for model in self._models:
                placing.to_device(model)
        self._pressure.rest()

    def _rest(self) -> None:
        spares, self.run.cache = self._cache.spares, None
        spares.patience, spares.are_lasting = 0, False
        self._pressure.rest()

    def _note_batch(self, original: Callable[..., T], *args: object, **kwargs: object) -> T:
        self._batch = largest_of([self._batch, size_of([args, kwargs])])
        return original(*args, **kwargs)

    def _job(self) -> str:
        """All that a choice depends on, but for the room and the batches."""
        placement, least = self.run.placement, replace(self._choices.least, directory=None)
        trained = sum(tensors.count(param) for param in self._trainer.model.parameters() if not param.stop_gradient)
        ranks = f"level {placement.level} on {collectives.world_size()}"
        most = replace(self._safest, directory=self._safest.directory and "disk")
        return f"{trained} trained, {ranks}, from {least.flags()} to {most.flags()}, fixed {self._choices.fixed_ratio}"

    def _resume(self, job: str) -> Choice | None:
        found = auto_record.read(self._trainer.state, self._choices, job, self._pressure.budget)
        if not all(collectives.of_all_ranks(found is not None)) or found is None:
            return None
        choice, pieces = found
        if sizes := long_sequences.sizes_of(self._trainer):
            sizes.room, sizes.has_cut = pieces
        logger.info("--offload_auto goes on as before the checkpoint. %s", self._in_words(choice.offload))
        return choice

    def _next(self) -> Offload:
        assert self._choice
        return self._choice.one_by_one if self.run.keeps_stock_order else self._choice.offload

    def _choose(self) -> Choice:
        planned, budget = self.run.prepare().blueprint.plan, self._pressure.budget
        host_room = host_limits.memory().available // host_limits.local_ranks() + footprint.peak(planned).host
        measurements, host_rooms = zip(*collectives.of_all_ranks((self._measure(), host_room)), strict=True)
        measured = max(measurements, key=lambda one: one.others + one.working + one.saved)
        fitting = Fitting(planned, measured, budget)
        chosen = one_by_one = fitting.fastest(self._choices, min(host_rooms), interleaves=False)
        if not self.run.keeps_stock_order and measured.work.micro_batches > 1:
            chosen = fitting.fastest(self._choices, min(host_rooms), interleaves=True)
        needed = footprint.stored(planned).device + measured.others + measured.working
        if chosen is None and needed > budget and self._is_limit:
            raise ValueError(
                f"--offload_device_memory allows {size_text(budget)}, and a step needs {size_text(needed)} with "
                "all offloaded that can be. Raise it, add --recompute, or use a smaller batch."
            )
        if chosen is None and needed > budget:
            logger.warning(
                "--offload_auto: even this placement needs more than %s. Add --recompute, or use a smaller batch.",
                size_text(budget),
            )
        if devices.tap() is None:  # nothing could give way
            chosen = one_by_one = None
        chosen, one_by_one = chosen or self._safest, one_by_one or self._safest
        logger.info("%s\n  %s", _table(fitting, chosen), self._in_words(chosen))
        return Choice(job=self._job(), budget=budget, working=measured.working, offload=chosen, one_by_one=one_by_one)

    def _measure(self) -> Measurement:
        run, args, peak = self.run, self._trainer.args, devices.recent_peak_bytes()
        planned, lasting = run.prepare().blueprint.plan, devices.live_bytes()
        largest = max(planned.specs, key=lambda spec: spec.size)
        tokens = self._batch.rows * self._batch.length
        streamed = [spec for lane in (*planned.lanes, *planned.frozen) if lane.traits.visits for spec in lane.specs]
        in_plan, copies = {spec.name for spec in streamed}, [c for m in self._models for c in placing.host_copies(m)]
        return Measurement(
            batch=self._batch,
            others=max(0, lasting - footprint.stored(planned).device),
            returning=sum(copy.size for copy in copies if copy.tensor.name not in in_plan),
            working=peak - lasting,
            saved=self._saved,
            hidden_state=tokens * min(largest.shape[-2:], default=1) * dtypes.itemsize(largest.dtype),
            work=Work(
                forward_flops=2 * tokens * sum(spec.size for spec in planned.specs),
                micro_batches=args.gradient_accumulation_steps,
                recompute=bool(getattr(args, "recompute", False)),
            ),
            speeds=SPEEDS,
        )

    def _move(self, offload: Offload) -> None:
        placement = replace(self.run.placement, offload=offload)
        is_new = offload != self.run.placement.offload
        for model in self._models[1:] if is_new and offload.parameters and not placement.pages_weights else ():
            placing.stream(model, self.run.link, placement)
        if is_new:
            self.run.relocate(offload)
        for model in self._models[1:]:
            if placement.fetches_weights:
                keep_spares(model, self._cache.spares)
            else:
                placing.to_device(model)

    def _in_words(self, offload: Offload) -> str:
        if not (flags := offload.flags()):
            return "All of it fits on the device."
        bucket = f"{self.run.placement.bucket_bytes / 2**20:g}"
        return f"The same with fixed flags: {shlex.join([*flags, '--optimizer_bucket_mb', bucket])}"


def keep_spares(model: Layer, spares: Spares) -> None:
    if residency := placing.residency_of(model):
        residency.keep_with(spares)


def _table(fitting: Fitting, offload: Offload) -> str:
    measured = fitting.measured
    kinds = footprint.by_kind(fitting.plan(offload))
    sent = measured.saved * offload.activations
    kinds["activations"] = footprint.Footprint(measured.working + measured.saved - sent, sent, 0)
    return "\n".join(
        [
            f"--offload_auto, for batches of {measured.batch.rows} by {measured.batch.length} within "
            f"{size_text(fitting.budget)}:",
            _COLUMNS("", "device", "host", "disk"),
            *(_COLUMNS(kind, *(size_text(size) if size else "-" for size in row)) for kind, row in kinds.items()),
        ]
    )
