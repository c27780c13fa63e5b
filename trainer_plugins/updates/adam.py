"""Adam and AdamW on the host: from the optimizer's options to the kernel's coefficients."""

from collections.abc import Mapping

import numpy as np

from trainer_plugins.buckets import Table
from trainer_plugins.compat import optimizers
from trainer_plugins.compat.slots import MASTER
from trainer_plugins.kernels import adam
from trainer_plugins.storage.columns import Column
from trainer_plugins.updates.settings import Scales, Settings


class AdamKernel:
    """One step. `decoupled` selects AdamW, whose decay shrinks the weights and stays out of the moments."""

    def __init__(self, settings: Settings, powers: Mapping[str, np.ndarray], scales: Scales, decoupled: bool) -> None:
        power1, power2 = powers["beta1_pow_acc"], powers["beta2_pow_acc"]
        rate = float(settings.optimizer.get_lr()) * settings.rates() * settings.ratios()
        decay = settings.option("weight_decay") * settings.decays() if decoupled else 0.0
        correction = np.sqrt(1 - power2)
        regularizers, index = settings.regularizers()
        penalties = [optimizers.penalty(regularizer) for regularizer in regularizers]
        if None in penalties:
            raise RuntimeError("The host update has no kernel for a custom regularizer. Use --offload_update device.")
        l1, l2 = np.array(penalties)[index].T
        coefficients = adam.Coefficients(
            *scales,
            l1=l1,
            l2=l2,
            beta1=settings.option("beta1"),
            beta2=settings.option("beta2"),
            keep=1 - rate * decay,
            rate=rate * correction / (1 - power1),
            epsilon=settings.option("epsilon") * correction,
        )
        self._coefficients = np.array(coefficients, power1.dtype)

    def __call__(
        self, table: Table, active: np.ndarray, gradients: Column, weights: Column, state: Mapping[str, Column]
    ) -> None:
        lengths = table.length * active[table.param]
        operands = {name: _operand(column, table) for name, column in state.items()}
        adam.adam(
            table.param,
            lengths,
            self._coefficients,
            _operand(gradients, table),
            _operand(weights, table),
            operands["moment1"],
            operands["moment2"],
            operands.get(MASTER),
            operands.get("moment2_max"),
        )


def _operand(column: Column, table: Table) -> adam.Operand:
    return adam.Operand(column.addresses(table), column.dtype)
