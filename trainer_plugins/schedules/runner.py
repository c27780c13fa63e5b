"""Runs micro-batches in trials and rounds, and keeps what those show from one step to the next."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from trainer_plugins.compat.trainers import records
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.log import logger
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.memory import room
from trainer_plugins.planning.fitting import Batch
from trainer_plugins.planning.placement import Placement
from trainer_plugins.runtime.activations import offload_activations
from trainer_plugins.schedules.appetite import Appetite
from trainer_plugins.schedules.batches import MicroBatch
from trainer_plugins.schedules.draws import DrawForecast
from trainer_plugins.schedules.reach import Doubt
from trainer_plugins.schedules.rounds import Misforeseen, Round
from trainer_plugins.schedules.setting import Setting, Shared
from trainer_plugins.schedules.trial import Trial
from trainer_plugins.training.run import Run

_TRIALS = 2  # a first pass sets things up and prefetches nothing, and only the second sees the loader at work
_RECORD = "rounds"
_MISSES = 3  # rounds in a row whose draws were not foreseen

# Note [Rounds and resuming]
# A resumed run has to add its gradients in the order of the run that went on: two rounds give (a + b) + (c + d). So a
# checkpoint has the measurement from which the rounds follow. The trials of a new process then run inside the first
# round, whose micro-batches go one by one, and that adds them as the round would have. That does not hold on ranks that
# reduce each pass's gradients. There the trials come first, and are taken back.


class Runner:
    def __init__(self, run: Run, trainer: AnyTrainer) -> None:
        self._run, self._trainer = run, trainer
        self.cause: str | None = None  # for which the rest of the run keeps stock's order
        self._forecast, self._trials_due, self._misses = DrawForecast(), _TRIALS, 0
        self._appetite: Appetite | None = None
        self._placement: Placement | None = None  # at which that was measured
        self._limit: int | None = None  # of a round's size, once one has run out of memory
        self._sent = 0  # the most activations that the host has held at once. That memory is used again
        self._offloading: tuple[Patches, Appetite] | None = None  # ours, with the appetite from before it
        self._has_tried_the_host = self._is_one_by_one = False
        self._due_if_unbroken: int | None = None  # trials, in the first step after a checkpoint with a measurement
        run.before_save.append(self._record)

    def begin_step(self) -> None:
        """After an evaluation, the first micro-batch switches the model back, which in a round would be a change."""
        if self._placement != self._run.placement:
            self._appetite = None if self._placement else self._recorded()
            self._placement = self._run.placement
        due = _TRIALS if self._appetite is None else int(not self._trainer.model.training)
        self._trials_due, self._is_one_by_one = max(due, self._trials_due), False

    def rehearse(self, setting: Setting, new_batch: Callable[[], MicroBatch]) -> None:
        """On all ranks, before a step's first gradient. See Note [Rounds and resuming]."""
        due, self._due_if_unbroken = self._due_if_unbroken, None
        if due is None or not self._run.parallel:
            return
        shared, states = Shared(setting), setting.generators.states()
        with suppress(Doubt):
            while self._trials_due:
                self._trial(setting, new_batch())
                setting.generators.set(states)
        if self.cause:
            shared.restore()
        setting.step.exchange.of_all_ranks(None)  # until then, another rank may add to this one's share
        setting.step.clear_gradients(set_to_zero=True)
        self._trials_due = due

    def runs_at_once(self) -> bool:
        """Whether a micro-batch has nothing to gain by waiting."""
        return bool(self.cause or self._appetite is None)

    def most(self, setting: Setting, batches: list[MicroBatch]) -> int:
        """How many of these fit in one round."""
        if self.runs_at_once() or not (self._appetite and batches):
            return 1
        found = self._fitting(self._appetite, batches)
        if self._offloading:
            (patches, before), self._offloading = self._offloading, None
            if found <= self._fitting(before, batches):
                patches.undo()
                self._appetite = before
                return self._fitting(before, batches)
            logger.info("The micro-batches' activations wait in host memory, so that more of them fit at once.")
        elif found < len(batches) and not setting.activations():
            self._try_the_host(self._appetite)
        return found

    def run(self, setting: Setting, batches: list[MicroBatch], most: int) -> list[Any]:
        """Returns their losses."""
        losses: list[Any] = []
        while rest := batches[len(losses) :]:
            rounds = -(-len(rest) // min(most, self._limit or most))
            chosen = rest[: 1 if self._is_one_by_one else -(-len(rest) // rounds)]
            if self.cause:
                losses.append(rest[0].run())
            elif len(chosen) == 1 and self._is_new(rest[0]):
                losses.append(self._trial(setting, rest[0], measures=True))
            elif self._trials_due:
                losses += [self._trial(setting, one) if self._trials_due else one.run() for one in chosen]
            else:
                losses += self._round(setting, chosen) if len(chosen) > 1 else [rest[0].run()]
        return losses

    def _flags(self) -> list[str]:
        offload, level = self._run.placement.offload, f"level {self._run.placement.level}"
        return [level, *(replace(offload, directory=None).flags() if offload else ())]

    def _record(self) -> None:
        is_known = self._appetite and self._placement == self._run.placement and not self._run.keeps_stock_order
        record = {"flags": self._flags(), "limit": self._limit, "has_evaluated": not self._trainer.model.training}
        if is_known and self._appetite:
            records.write(self._trainer.state, _RECORD, record | {"appetite": asdict(self._appetite)})
        elif records.read(self._trainer.state, _RECORD):
            records.write(self._trainer.state, _RECORD, {})

    def _recorded(self) -> Appetite | None:
        record = records.read(self._trainer.state, _RECORD)
        if not record or record["flags"] != self._flags():
            return None
        self._limit, self._due_if_unbroken = record["limit"], int(record["has_evaluated"])
        return Appetite(**record["appetite"] | {"batch": Batch(*record["appetite"]["batch"])})

    def _fitting(self, measured: Appetite, batches: list[MicroBatch]) -> int:
        on_device, on_host = room.for_passes(self._run.placement.room), room.on_host() + self._sent
        on_device -= self._run.cache.pager.planned_bytes() if self._run.cache else 0
        return min(measured.most([batch.size for batch in batches], on_device, on_host), self._limit or len(batches))

    def _is_new(self, batch: MicroBatch) -> bool:
        """An estimate for a longer batch than the measured one is far too high."""
        return self._appetite is None or batch.size.times(self._appetite.batch) > 1

    def _try_the_host(self, measured: Appetite) -> None:
        """Once, and only if the activations are fewer bytes than the weights that a further round would fetch."""
        if measured.carried < measured.fetched and not self._has_tried_the_host:
            self._has_tried_the_host, patches = True, Patches()
            self._run.until_the_end.also(patches.undo)
            if offload_activations(self._trainer.model, self._run.link, patches):
                self._offloading, self._trials_due = (patches, measured), 1

    def _trial(self, setting: Setting, batch: MicroBatch, *, measures: bool = False) -> Any:
        trial = Trial(setting, batch)
        loss, measured = trial.run()
        is_first, self._trials_due = self._trials_due == _TRIALS, max(0, self._trials_due - 1)
        self._forecast.learn(batch.dimensions, trial.draws)
        if not is_first:
            self.cause = trial.cause
            if measures or self._offloading:
                self._appetite = measured
            elif self._appetite and self._appetite.is_refuted_by(measured):  # the job has been changed
                self._appetite, self._is_one_by_one = measured, True
        return loss

    def _round(self, setting: Setting, batches: list[MicroBatch]) -> list[Any]:
        attempt = Round(setting, batches, self._forecast)
        losses, setback = attempt.run(), attempt.setback
        self._sent = max(self._sent, len(batches) * self._appetite.sent if self._appetite else 0)
        self._misses = self._misses + 1 if isinstance(setback, Misforeseen) else 0
        self._is_one_by_one = setback is not None
        if isinstance(setback, Misforeseen):
            self.cause = "their random draws cannot be foreseen" if self._misses == _MISSES else None
        elif isinstance(setback, MemoryError):
            self._limit = len(batches) // 2
        elif setback:  # if the error has nothing to do with the order, it is about to come again
            self.cause = str(setback) if isinstance(setback, Doubt) else f"side by side they raised {setback!r}"
        return losses
