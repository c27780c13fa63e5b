"""A lane: parameters that are stored and updated alike, with everything that belongs to them."""

from dataclasses import dataclass

import numpy as np

from trainer_plugins.buckets import Layout
from trainer_plugins.storage.gradients import Gradients
from trainer_plugins.storage.state import State
from trainer_plugins.storage.weights import Weights
from trainer_plugins.updates.rules import Rule
from trainer_plugins.updates.settings import Settings


@dataclass(eq=False)
class Lane:
    layout: Layout
    rule: Rule
    settings: Settings
    state: State
    weights: Weights
    gradients: Gradients
    split_axes: tuple[str, ...]  # of a mesh, along which the ranks hold different parts of its parameters

    def advance_powers(self, active: np.ndarray) -> None:
        for name, values in self.state.powers.items():
            np.multiply(values, self.settings.option(self.rule.powers[name]).astype(values.dtype), values, where=active)
