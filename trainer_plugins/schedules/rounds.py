"""Runs micro-batches layer by layer, so that the result is that of stock's order.

Note [Admitting a micro-batch]
Reading the code and a trial have found nothing that makes the order show, but a pass may still do something new. Until
its backward pass begins, a micro-batch has left no trace that cannot be taken back. So that is where it is *admitted*,
and in stock's order: only if no shared state has changed, and if it has started to draw where the one before it ended.
Otherwise, or if it fails, the state is put back, and it is abandoned with all that come after it. Those that were
admitted have seen nothing wrong, and finish. The caller runs the others again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle

from trainer_plugins.compat.paddle import generators
from trainer_plugins.compat.paddle.ambient import Ambient
from trainer_plugins.compat.paddle.generators import Draw, States
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import backward, hook_errors, saved_hooks, turns
from trainer_plugins.runtime.waves import Abandoned, SetAside, Strand, Waves, conductor
from trainer_plugins.schedules import snapshots
from trainer_plugins.schedules.batches import MicroBatch
from trainer_plugins.schedules.draws import DrawForecast
from trainer_plugins.schedules.reach import Doubt
from trainer_plugins.schedules.setting import Setting, Shared, acts_after_backward


class Misforeseen(Exception):
    """A micro-batch has drawn other numbers than were foreseen. See Note [Foreseeing draws]."""


class Round:
    def __init__(self, setting: Setting, batches: list[MicroBatch], forecast: DrawForecast) -> None:
        self._setting, self._batches = setting, batches
        self.setback: BaseException | None = None  # why not all were admitted
        self._shared, self._outside = Shared(setting), Ambient.now()
        self._usual_slots = setting.generators.slots()
        self._starts = forecast.starts([batch.dimensions for batch in batches], setting.generators)
        self._end = self._starts[0]  # of the last that was admitted
        self._admitted, self._forecast = 0, forecast
        self._draws: dict[object, list[Draw]] = {}  # by strand
        parts: list[SetAside] = [self._set_paddle_aside, backward.set_aside, saved_hooks.set_aside]
        parts += [snapshots.Switches(setting.reach.layers).set_aside]
        parts += [owner.set_aside for owner in (*setting.residencies, setting.activations()) if owner]
        self._strands = [Strand(partial(self._work, number), parts) for number in range(len(batches))]

    def run(self) -> list[Any]:
        """Returns the losses of those that have been admitted, whose gradients are then added."""
        try:
            turns.taking(hook_errors.delivering, self._run)
            return [strand.result for strand in self._strands[: self._admitted]]
        finally:  # strands refer to the round, and the cycle would keep the batches on the device
            self._strands.clear()
            self._draws.clear()

    def _run(self) -> None:
        waves, patches = Waves(self._strands, self._send_gradients), Patches()
        with patches:
            patches.also(lambda: self._setting.generators.set(self._end))
            patches.also(waves.end_wave)
            for lane in self._setting.step.lanes:
                patches.also(lane.gradients.end_round)
                lane.gradients.begin_round()
            generators.on_draw(lambda draw: self._draws.setdefault(conductor.get(), []).append(draw), patches)
            patches.also(partial(self._abandon_from, 0))
            while strand := waves.run_next():
                self._check(strand)

    def _work(self, number: int) -> Any:
        try:
            self._setting.generators.set(self._starts[number])
            backward.at_start(partial(self._admit, number))
            loss = self._batches[number].attempt()
            if number >= self._admitted:  # it has had no backward pass
                self._admit(number)
            if not generators.are_equal(self._setting.generators.states(), self._starts[number]):
                raise snapshots.too_late("the state of the random generator")
            return loss
        finally:
            for residency in self._setting.residencies:
                residency.end_micro_batch()
            conductor.set(None)  # the strand owns this context, so that would be a cycle too

    def _admit(self, number: int) -> None:
        """See Note [Admitting a micro-batch]. From here on, `_starts` has the state at which it has to end."""
        if number < self._admitted:
            raise snapshots.too_late("the gradients a second time")
        self._strands[number].wait_until(lambda: self._admitted == number)
        if change := self._shared.change():
            self.setback = Doubt(f"a micro-batch changes {change}")
        elif cause := acts_after_backward():
            self.setback = Doubt(cause)
        elif not generators.are_equal(self._starts[number], self._end):
            self.setback = Misforeseen()
            self._forecast.learn(self._batches[number - 1].dimensions, self._draws[number - 1])
        if self.setback:
            raise Abandoned
        self._draws[number] = self._draws.pop(self._strands[number], [])
        self._starts[number] = self._end = self._setting.generators.states()
        self._admitted += 1

    def _check(self, strand: Strand) -> None:
        """After each of its turns."""
        is_admitted, error = strand in self._strands[: self._admitted], strand.error
        if error and (is_admitted or not isinstance(error, Exception | Abandoned)):
            raise error
        if not error and (change := self._shared.named.change()):
            if is_admitted and self._setting.reach.has_own_backward:
                raise snapshots.too_late(change)
            if is_admitted:  # it was another thread, whose timing stock does not fix either, and whose change stays
                self._shared = Shared(self._setting)
            error = Doubt(f"a micro-batch changes {change}")
        if error:
            self.setback = self.setback or error.with_traceback(None)
            self._abandon_from(self._admitted)
            self._shared.restore()
            self._shared = Shared(self._setting)

    def _abandon_from(self, first: int) -> None:
        for strand in self._strands[first:]:
            strand.abandon()

    def _send_gradients(self) -> None:
        with paddle.no_grad():
            for lane in self._setting.step.lanes:
                lane.gradients.send_round()

    def _set_paddle_aside(self) -> Callable[[], None]:
        own, slots = Ambient.now(), self._setting.generators.slots()
        self._outside.restore()
        self._setting.generators.use(self._usual_slots)
        return partial(self._put_paddle_back, own, self._setting.generators.states(), slots)

    def _put_paddle_back(self, own: Ambient, states: States, slots: list[int]) -> None:
        own.restore()
        self._setting.generators.set(states)
        self._setting.generators.use(slots)
