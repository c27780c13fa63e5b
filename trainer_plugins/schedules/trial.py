"""Runs one micro-batch by itself, as stock does, and learns from it whether and how many can run side by side."""

from functools import partial
from typing import Any

from trainer_plugins.compat.paddle import devices, generators, layers, tensors
from trainer_plugins.compat.paddle.generators import Draw
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import backward
from trainer_plugins.runtime.waves import Conductor, Stop, conductor
from trainer_plugins.schedules import appetite
from trainer_plugins.schedules.appetite import Appetite
from trainer_plugins.schedules.batches import MicroBatch
from trainer_plugins.schedules.setting import Setting, Shared, acts_after_backward

_MEASURED_STOPS = 64  # of the backward pass. Layers repeat, and a measurement waits for the gradients to leave


class Trial(Conductor):
    def __init__(self, setting: Setting, batch: MicroBatch) -> None:
        self._setting, self._batch = setting, batch
        self.draws: list[Draw] = []
        self.cause: str | None = None  # for which micro-batches like this one have to keep stock's order
        self._shared: Shared | None = None
        self._passes = self._backward_stops = self._forward_draws = 0
        self._lasting = self._carried = self._gradients = self._fetched = self._unseen = 0

    def run(self) -> tuple[Any, Appetite]:
        """Returns the loss too."""
        setting, patches = self._setting, Patches()
        devices.restart_peak()
        self._lasting, start = self._held(), setting.generators.states()
        collectives = setting.step.exchange.foreign_collectives()
        with patches:
            generators.on_draw(self.draws.append, patches)
            patches.also(partial(conductor.reset, conductor.set(self)))
            patches.also(lambda: backward.at_start(None))
            backward.at_start(self._before_backward)
            loss = self._batch.run()
        working = appetite.live_and_peak()[1] - self._lasting + self._unseen
        self._note(self._shared and (change := self._shared.change()) and f"a micro-batch changes {change}")
        self._note(self._passes > 1 and "a micro-batch has several backward passes")
        self._note(setting.step.exchange.foreign_collectives() > collectives and "a micro-batch talks to other ranks")
        self._note(not self._explains(start) and "random numbers are drawn other than by a forward pass's dropout")
        activations = setting.activations()
        return loss, Appetite(
            batch=self._batch.size,
            working=working,
            carried=self._carried,
            sent=activations.stash.sent_bytes if activations and activations.is_wanted else 0,
            gradients=self._gradients,
            fetched=self._fetched,
        )

    def arrive(self, stop: Stop) -> None:
        # What is set before the first stop, as `model.train()` does, is set in stock's order in a round too.
        self._shared = self._shared or Shared(self._setting, ignored=layers.SWITCHES)
        absent = [group for group in stop.groups if not group.is_present]
        trained = [tensor for group in absent for tensor in group.tensors if not tensor.stop_gradient]
        self._gradients = max(self._gradients, 4 * sum(map(tensors.count, trained)))
        self._fetched += sum(group.source.size for group in absent)
        self._backward_stops += stop.is_backward
        if absent and self._backward_stops <= _MEASURED_STOPS:
            for lane in self._setting.step.lanes if stop.is_backward else ():
                lane.gradients.let_leave()
            self._carried = max(self._carried, self._held() - self._lasting)

    def allow_for(self, size: int) -> None:
        self._unseen = max(self._unseen, size)

    def _before_backward(self) -> None:
        self._passes += 1
        self._forward_draws = len(self.draws)
        self._note(acts_after_backward())

    def _explains(self, start: generators.States) -> bool:
        """Whether the forward pass's dropout alone has moved the generators. Recomputing puts them back."""
        if self._passes:
            del self.draws[self._forward_draws :]
        own = self._setting.generators
        end = own.states()
        try:
            own.set(start)
            for draw in self.draws:
                draw.repeat()
            return generators.are_equal(own.states(), end)
        finally:
            own.set(end)

    def _held(self) -> int:
        """All but the groups, which micro-batches have in common."""
        groups = [group for residency in self._setting.residencies for group in residency.fetcher.on_device()]
        return appetite.live_and_peak()[0] - sum(one.source.size for one in groups)

    def _note(self, cause: object) -> None:
        if isinstance(cause, str):
            self.cause = self.cause or cause
