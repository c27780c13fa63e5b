"""Adam and AdamW on the host: from the optimizer's options to the kernel's coefficients."""

from collections.abc import Mapping

import numpy as np

from trainer_plugins.compat.paddle import probes
from trainer_plugins.compat.paddle.tensors import number
from trainer_plugins.kernels import adam_loop
from trainer_plugins.kernels.adam_loop import Writes
from trainer_plugins.kernels.compact_adam_loop import compact_adam
from trainer_plugins.memory.columns import Column
from trainer_plugins.planning.compact import UPPER, scales_of
from trainer_plugins.planning.layout import Rows
from trainer_plugins.planning.specs import MASTER
from trainer_plugins.updates.kernel import SplitKernel, operand
from trainer_plugins.updates.settings import Scales, Settings

_COMPACT_NAMES = {MASTER: "master", UPPER: "upper"} | {
    own: f"{name}{suffix}"
    for slot, name in (("moment1", "m"), ("moment2", "v"), ("moment2_max", "largest"))
    for own, suffix in ((slot, ""), (scales_of(slot), "_scales"))
}


class AdamKernel(SplitKernel):
    decoupled, has_compact_form = False, True

    def __init__(self, settings: Settings, powers: Mapping[str, np.ndarray], scales: Scales) -> None:
        power1, power2 = powers["beta1_pow_acc"], powers["beta2_pow_acc"]
        form = probes.adam_form(settings.device, decoupled=self.decoupled)
        self._coefficients = adam_loop.coefficients(
            *scales,
            penalties=settings.penalties(),
            learning_rate=number(settings.optimizer.get_lr()),
            rates=settings.rates(),
            ratios=settings.ratios() if form.heeds_ratio else settings.ones,
            decay=settings.option("weight_decay") if self.decoupled else settings.zeros,
            decays=settings.decays() if self.decoupled else settings.zeros,
            beta1=settings.option("beta1"),
            beta2=settings.option("beta2"),
            epsilon=settings.option("epsilon"),
            corrects_epsilon=form.corrects_epsilon,
            power1=power1,
            power2=power2,
        )
        self._power2, self._count = power2.copy(), settings.step_count()

    def apply(
        self, rows: Rows, active: np.ndarray, gradients: Column, weights: Column, state: Mapping[str, Column]
    ) -> None:
        self._run(Writes.ALL, rows, active, gradients, weights, state)

    def write_weights(
        self, rows: Rows, active: np.ndarray, gradients: Column, weights: Column, state: Mapping[str, Column]
    ) -> None:
        self._run(Writes.WEIGHTS, rows, active, gradients, weights, state)

    def write_state(
        self, rows: Rows, active: np.ndarray, gradients: Column, weights: Column, state: Mapping[str, Column]
    ) -> None:
        self._run(Writes.STATE, rows, active, gradients, weights, state)

    def _run(
        self,
        writes: Writes,
        rows: Rows,
        active: np.ndarray,
        gradients: Column,
        weights: Column,
        state: Mapping[str, Column],
    ) -> None:
        lengths = rows.length * active[rows.param]
        operands = {name: operand(column, rows) for name, column in state.items()}
        if operands["moment1"].dtype not in ("float32", "float64"):
            named = {_COMPACT_NAMES[name]: found for name, found in operands.items()}
            named |= {"grad": operand(gradients, rows), "weight": operand(weights, rows)}
            return compact_adam(rows.param, lengths, self._coefficients, self._seeds(rows), named)
        adam_loop.adam(
            rows.param,
            lengths,
            self._coefficients,
            operand(gradients, rows),
            operand(weights, rows),
            operands["moment1"],
            operands["moment2"],
            operands.get(MASTER),
            operands.get("moment2_max"),
            writes,
        )

    def _seeds(self, rows: Rows) -> np.ndarray:
        """From what a checkpoint holds. The power of beta2 tells the steps apart until it has underflowed."""
        power = self._power2[rows.param]
        step = np.where(power > 1e-37, power.view(np.uint32), self._count).astype(np.uint64)
        return (step << np.uint64(32)) + rows.offset.astype(np.uint64)


class AdamWKernel(AdamKernel):
    decoupled = True  # the decay shrinks the weights, and stays out of the moments
