"""What the host update asks of an optimizer's kernel."""

from collections.abc import Mapping
from typing import ClassVar, Protocol, runtime_checkable

import numpy as np

from trainer_plugins.compat.paddle.optimizer_facts import OptimizerFacts
from trainer_plugins.kernels.elements import Operand
from trainer_plugins.memory.columns import Column
from trainer_plugins.planning.layout import Rows
from trainer_plugins.updates.settings import Scales, Settings


class HostKernel(Protocol):
    """Made anew at each step, from the options as they then are."""

    has_compact_form: ClassVar[bool] = False  # whether it also works on the state of `planning/compact.py`

    @classmethod
    def unsupported(cls, facts: OptimizerFacts) -> str | None:
        """Names an option of the optimizer's that this kernel does not implement, if there is one."""
        return None

    def __init__(self, settings: Settings, powers: Mapping[str, np.ndarray], scales: Scales) -> None: ...

    def apply(
        self, rows: Rows, active: np.ndarray, gradients: Column, weights: Column, state: Mapping[str, Column]
    ) -> None:
        """Updates, in place, those `rows` whose parameter is in the mask `active`. All columns are in host memory."""


@runtime_checkable
class SplitKernel(HostKernel, Protocol):
    """On exact state with master weights, these two in turn do what `apply` does. See Note [Splitting the update]."""

    def write_weights(
        self, rows: Rows, active: np.ndarray, gradients: Column, weights: Column, state: Mapping[str, Column]
    ) -> None:
        """Leaves the state as it is."""

    def write_state(
        self, rows: Rows, active: np.ndarray, gradients: Column, weights: Column, state: Mapping[str, Column]
    ) -> None:
        """Neither reads nor writes the weights."""


def operand(column: Column, rows: Rows) -> Operand:
    return Operand(column.addresses(rows), column.dtype)
