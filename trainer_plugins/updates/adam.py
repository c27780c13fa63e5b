"""Adam and AdamW on the host: from the optimizer's options to the kernel's coefficients."""

from collections.abc import Mapping

import numpy as np

from trainer_plugins.compat import devices, optimizers, probes
from trainer_plugins.kernels import adam_loop
from trainer_plugins.memory.columns import Column
from trainer_plugins.planning.layout import Rows
from trainer_plugins.planning.specs import MASTER
from trainer_plugins.updates.kernel import HostKernel
from trainer_plugins.updates.settings import Scales, Settings


class AdamKernel(HostKernel):
    decoupled = False

    def __init__(self, settings: Settings, powers: Mapping[str, np.ndarray], scales: Scales) -> None:
        power1, power2 = powers["beta1_pow_acc"], powers["beta2_pow_acc"]
        form = probes.adam_form(devices.kind(), decoupled=self.decoupled)
        ratios = settings.ratios() if form.heeds_ratio else 1.0
        rate = float(settings.optimizer.get_lr()) * settings.rates() * ratios
        decay = settings.option("weight_decay") * settings.decays() if self.decoupled else 0.0
        correction = np.sqrt(1 - power2)
        regularizers, index = settings.regularizers()
        penalties = [optimizers.penalty(regularizer) for regularizer in regularizers]
        if None in penalties:
            raise RuntimeError("The host update has no kernel for a custom regularizer. Use --offload_update device.")
        l1, l2 = np.array(penalties)[index].T
        coefficients = adam_loop.Coefficients(
            *scales,
            l1=l1,
            l2=l2,
            beta1=settings.option("beta1"),
            beta2=settings.option("beta2"),
            keep=1 - rate * decay,
            rate=rate * correction / (1 - power1),
            epsilon=settings.option("epsilon") * (correction if form.corrects_epsilon else 1.0),
        )
        self._coefficients = np.array(coefficients, power1.dtype)

    def apply(
        self, rows: Rows, active: np.ndarray, gradients: Column, weights: Column, state: Mapping[str, Column]
    ) -> None:
        lengths = rows.length * active[rows.param]
        operands = {name: _operand(column, rows) for name, column in state.items()}
        adam_loop.adam(
            rows.param,
            lengths,
            self._coefficients,
            _operand(gradients, rows),
            _operand(weights, rows),
            operands["moment1"],
            operands["moment2"],
            operands.get(MASTER),
            operands.get("moment2_max"),
        )


class AdamWKernel(AdamKernel):
    decoupled = True  # the decay shrinks the weights, and stays out of the moments


def _operand(column: Column, rows: Rows) -> adam_loop.Operand:
    return adam_loop.Operand(column.addresses(rows), column.dtype)
