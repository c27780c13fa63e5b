"""What one step's micro-batches run in, and the checks that a trial and a round have in common."""

import sys
from collections.abc import Iterable
from types import FrameType

from paddle.nn import Layer

from trainer_plugins.compat.paddle import ambient, callers
from trainer_plugins.compat.paddle.generators import Generators, Tracked
from trainer_plugins.compat.trainers import loops
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.hooks import gradient_hooks, saved_hooks
from trainer_plugins.runtime.activations import Activations, activations_of
from trainer_plugins.schedules import reading
from trainer_plugins.schedules.reach import Doubt, Reach
from trainer_plugins.schedules.snapshots import Attributes, Named
from trainer_plugins.step.step import Step
from trainer_plugins.streaming.residency import Residency


class Setting:
    """Callbacks may change anything between two steps, so each step makes a new one.

    Raises:
        Doubt: Something in it could make the order show.
    """

    def __init__(self, trainer: AnyTrainer, model: Layer, step: Step) -> None:
        if cause := loops.why_in_order(trainer):
            raise Doubt(cause)
        if saved_hooks.has_foreign():
            raise Doubt("your hooks on saved tensors see them in turn")
        if ambient.widens_gradients_after_each_pass():
            raise Doubt("amp.decorate's master_grad acts after each backward pass")
        for param in (param for lane in step.lanes for param in lane.settings.params):
            if gradient_hooks.has_foreign_hooks(param):
                raise Doubt(f"{param.name} has a hook on its gradient")
        self.trainer, self.step, self.generators = trainer, step, Generators()
        self.reach = Reach(trainer, model)
        weights = (weight for layer in self.reach.layers for weight in dict.values(layer._parameters))
        self.residencies = list(dict.fromkeys(filter(None, map(Residency.of, weights))))

    def activations(self) -> Activations | None:
        return activations_of(self.trainer.model)


class Shared:
    """The state of a setting at one moment."""

    def __init__(self, setting: Setting, ignored: Iterable[str] = ()) -> None:
        """`ignored` are names of attributes."""
        self.named, self._attributes = Named(setting.reach), Attributes(setting.trainer, setting.reach.layers, ignored)
        self._tracked = Tracked()

    def change(self) -> str | None:
        if self._tracked.have_moved():
            return "a random state of fleet's tracker"
        return self.named.change() or self._attributes.change()

    def restore(self) -> None:
        self.named.restore()
        self._attributes.restore()
        self._tracked.restore()


def acts_after_backward() -> str | None:
    """Call it as a backward pass begins. What follows that pass would see the other micro-batches' work."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not callers.in_training_loop(frame):
        if not callers.in_library(frame) and reading.acts_afterwards(frame):
            return f"{reading.title(frame.f_code)} goes on after the backward pass"
        frame = frame.f_back
    return None
