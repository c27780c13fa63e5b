"""What the host update asks of an optimizer's kernel."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from trainer_plugins.memory.columns import Column
from trainer_plugins.planning.layout import Rows
from trainer_plugins.updates.settings import Scales, Settings


class HostKernel(Protocol):
    """Made anew at each step, from the options as they then are."""

    def __init__(self, settings: Settings, powers: Mapping[str, np.ndarray], scales: Scales) -> None: ...

    def apply(
        self, rows: Rows, active: np.ndarray, gradients: Column, weights: Column, state: Mapping[str, Column]
    ) -> None:
        """Updates, in place, those `rows` whose parameter is in the mask `active`. All columns are in host memory."""
