"""Runs micro-batches in trials and rounds, and keeps what those show from one step to the next.

Note [The order of a sum]
In rounds of three, the gradients of six micro-batches add up as (1 + 2 + 3) + (4 + 5 + 6). A resumed run begins with
two trials, and 1 + 2 + (3 + 4) + (5 + 6) would round differently. So once a step has begun with a micro-batch alone,
the others that its first round would have had run alone too, which gives the usual sum. That does not hold on
ranks that reduce each pass's gradients. There, a run that goes on after SIGTERM has its trials first, for nothing.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.log import logger
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.memory import room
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
_MISSES = 3  # rounds in a row whose draws were not foreseen


class Runner:
    def __init__(self, run: Run, trainer: AnyTrainer) -> None:
        self._run, self._trainer = run, trainer
        self.cause: str | None = None  # for which the rest of the run keeps stock's order
        self._forecast, self._trials_due, self._misses = DrawForecast(), _TRIALS, 0
        self._appetite: Appetite | None = None
        self._placement = run.placement  # at which that was measured
        self._limit: int | None = None  # of a round's size, once one has run out of memory
        self._sent = 0  # the most activations that the host has held at once. That memory is used again
        self._offloading: tuple[Patches, Appetite] | None = None  # ours, with the appetite from before it
        self._has_tried_the_host = False
        self._done = 0  # micro-batches of this step

    def begin_step(self) -> None:
        """After an evaluation, the first micro-batch switches the model back, which in a round would be a change."""
        self._done = 0
        if self._placement != self._run.placement:
            self._placement, self._appetite = self._run.placement, None
        if self._appetite is None or not self._trainer.model.training:
            self._trials_due = max(1, self._trials_due)

    def rehearse(self, setting: Setting, new_batch: Callable[[], MicroBatch], *, has_evaluated: bool) -> None:
        """Has the trials and takes them back, on all ranks, before any gradient. See Note [The order of a sum]."""
        shared, states = Shared(setting), setting.generators.states()
        with suppress(Doubt):
            while self._trials_due:
                self._trial(setting, new_batch())
                setting.generators.set(states)
        if self.cause:
            shared.restore()
        setting.step.exchange.of_all_ranks(None)  # until then, another rank may add to this one's share
        setting.step.clear_gradients(set_to_zero=True)
        self._trials_due = int(has_evaluated)  # see `begin_step`

    def runs_at_once(self) -> bool:
        """Whether a micro-batch has nothing to gain by waiting."""
        return bool(self.cause or self._trials_due)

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
            done, largest = self._done + len(losses), min(most, self._limit or most)
            is_in_first = 0 < done < _first_round(done + len(rest), largest)  # see Note [The order of a sum]
            chosen = rest[: 1 if is_in_first else _first_round(len(rest), largest)]
            if self.cause:
                losses.append(rest[0].run())
            elif self._trials_due or (len(chosen) == 1 and self._is_new(rest[0])):
                losses.append(self._trial(setting, rest[0]))
            else:
                losses += self._round(setting, chosen) if len(chosen) > 1 else [rest[0].run()]
        self._done += len(losses)
        return losses

    def _fitting(self, measured: Appetite, batches: list[MicroBatch]) -> int:
        on_device, on_host = room.for_passes(self._run.placement.room), room.on_host() + self._sent
        sizes = [batch.size for batch in batches + batches[:1] * self._done]  # as if none of the step's had run yet
        return min(measured.most(sizes, on_device, on_host), self._limit or len(sizes))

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

    def _trial(self, setting: Setting, batch: MicroBatch) -> Any:
        trial = Trial(setting, batch)
        loss, measured = trial.run()
        is_first, self._trials_due = self._trials_due == _TRIALS, max(0, self._trials_due - 1)
        self._forecast.learn(batch.dimensions, trial.draws)
        if not is_first:
            self.cause = trial.cause
            if self._offloading or self._appetite is None or batch.size.times(self._appetite.batch) >= 1:
                self._appetite = measured
        return loss

    def _round(self, setting: Setting, batches: list[MicroBatch]) -> list[Any]:
        attempt = Round(setting, batches, self._forecast)
        losses, setback = attempt.run(), attempt.setback
        self._sent = max(self._sent, len(batches) * self._appetite.sent if self._appetite else 0)
        self._misses = self._misses + 1 if isinstance(setback, Misforeseen) else 0
        if isinstance(setback, Misforeseen):
            self.cause = "their random draws cannot be foreseen" if self._misses == _MISSES else None
        elif isinstance(setback, MemoryError):
            self._limit = len(batches) // 2
        elif setback:  # if the error has nothing to do with the order, it is about to come again
            self.cause = str(setback) if isinstance(setback, Doubt) else f"side by side they raised {setback!r}"
        return losses


def _first_round(count: int, largest: int) -> int:
    """Its size, where so many micro-batches are spread evenly over the fewest rounds."""
    return -(-count // -(-count // largest))
