"""SGD and Momentum on the host: from the optimizer's options to the kernel's coefficients."""

from collections.abc import Mapping

import numpy as np

from trainer_plugins.compat.paddle.optimizer_facts import OptimizerFacts
from trainer_plugins.compat.paddle.tensors import number
from trainer_plugins.kernels.momentum_loop import descend
from trainer_plugins.memory.columns import Column
from trainer_plugins.planning.layout import Rows
from trainer_plugins.planning.specs import MASTER
from trainer_plugins.updates.kernel import HostKernel, operand
from trainer_plugins.updates.settings import Scales, Settings


class SgdKernel(HostKernel):
    def __init__(self, settings: Settings, powers: Mapping[str, np.ndarray], scales: Scales) -> None:
        rate = number(settings.optimizer.get_lr()) * settings.rates()
        self._table = np.array([*scales, *settings.penalties(), rate, *np.zeros((2, len(rate)))])

    def apply(
        self, rows: Rows, active: np.ndarray, gradients: Column, weights: Column, state: Mapping[str, Column]
    ) -> None:
        table = self._table.astype(np.float64 if weights.dtype == "float64" else np.float32)
        others = [
            operand(column, rows) if column else None for column in (weights, state.get(MASTER), state.get("velocity"))
        ]
        descend(rows.param, rows.length * active[rows.param], table, operand(gradients, rows), *others)


class MomentumKernel(SgdKernel):
    @classmethod
    def unsupported(cls, facts: OptimizerFacts) -> str | None:
        reason = "rescale_grad, which Paddle's CPU and GPU operators treat differently"
        return reason if facts.rescales_gradients else None

    def __init__(self, settings: Settings, powers: Mapping[str, np.ndarray], scales: Scales) -> None:
        super().__init__(settings, powers, scales)
        *_, l2, _, momentum, is_nesterov = self._table
        # The optimizer's L2 decay is an option of its operator, and gives way to a parameter's own regularizer.
        l2 += np.where(settings.has_own_regularizer(), 0, settings.option("regularization_coeff"))
        momentum[:], is_nesterov[:] = settings.option("momentum"), settings.option("use_nesterov")
