"""A lane: parameters that are stored and updated alike, with everything that belongs to them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trainer_plugins.compat.paddle.streams import Mark
from trainer_plugins.gradients.gradients import Gradients
from trainer_plugins.memory.optimizer_state import State
from trainer_plugins.planning.layout import Layout
from trainer_plugins.planning.planner import Traits
from trainer_plugins.updates.registry import Rule
from trainer_plugins.updates.settings import Scales, Settings
from trainer_plugins.weights.weights import Weights


@dataclass(eq=False, frozen=True, kw_only=True)
class Lane:
    traits: Traits
    layout: Layout
    rule: Rule
    settings: Settings
    state: State
    weights: Weights
    gradients: Gradients

    def advance_powers(self, active: np.ndarray) -> None:
        """Counts a step for the parameters of the mask, as Adam does by multiplying `beta1_pow_acc` by `beta1`."""
        for name, values in self.state.powers.items():
            np.multiply(values, self.settings.option(self.rule.powers[name], values.dtype), values, where=active)


class Update(Protocol):
    def apply(self, active: np.ndarray, scales: Scales, ready: Mark | None, *, overlaps: bool) -> None:
        """Updates the parameters of the mask `active`. Their gradients are final once `ready` has passed.

        With `overlaps`, the step will not wait for what is left to the worker.
        """
