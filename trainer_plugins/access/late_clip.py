"""Clips a plain loop's gradients on the CPU only if they are still wanted after the step."""

from collections.abc import Sequence

import numpy as np
import paddle

from trainer_plugins.compat.paddle import grads
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import gradient_hooks, interception
from trainer_plugins.hooks.interception import GradientKeeper

# Note [A clip that is put off]
# The stock global clip multiplies each gradient in place. The host kernel multiplies as it reads, and writes nothing
# back: on the CPU that would be one more pass over memory in every step, for values that nearly every loop clears next.
# So the step only notes each gradient's factor. The invariant is that a stored gradient times its noted factor is the
# stock gradient, and that the factor is applied before anything uses it. After a step, the first of these settles it:
# - the gradient is cleared or assigned, and the factor is forgotten;
# - code asks the parameter for its gradient, a backward pass is about to add to it, or another step begins. Then it is
#   multiplied.
# Gradients that other code already holds are clipped at once. See Note [A gradient in other hands].


class LateClip:
    """For the parameters of one lane, whose gradients stay on them."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params, self._ids = params, list(map(id, params))
        self._keeper = _Keeper(interception.gradient_keeper_of(params[0]))
        self._hooks = gradient_hooks.before_accumulation(params, self._arrive)
        for param in params:
            interception.keep_gradient(param, self._keeper)

    def put_off(self, factors: np.ndarray) -> None:
        self._keeper.due = dict(zip(self._ids, factors.tolist(), strict=True))

    def apply(self) -> None:
        for param in self._params if self._keeper.due else ():
            self._keeper.apply(param)

    def forget(self) -> None:
        """The gradients are being cleared, except those of parameters that have been frozen since the step."""
        for param in [param for param in self._params if param.stop_gradient] if self._keeper.due else ():
            self._keeper.apply(param)
        self._keeper.due.clear()

    def release(self) -> None:
        self.apply()
        while self._hooks:
            self._hooks.pop().remove()
        for param in self._params:
            interception.keep_gradient(param, self._keeper.covered)

    def _arrive(self, index: int, _: Tensor | None) -> None:
        if self._keeper.due:
            self._keeper.apply(self._params[index])


class _Keeper(GradientKeeper):
    """It refers to no parameter, because Python cannot collect a cycle through a tensor's attributes."""

    def __init__(self, covered: GradientKeeper | None) -> None:
        self.covered = covered  # the watcher of flat gradients, which still has to hear of everything
        self.due: dict[int, float] = {}  # by the parameter's `id`

    def apply(self, param: Tensor) -> None:
        if (factor := self.due.pop(id(param), 1)) != 1 and (gradient := grads.of(param)) is not None:
            with paddle.no_grad():
                grads.scaled(gradient, factor)

    def show(self, param: Tensor, framework_caller: object | None) -> None:
        self.apply(param)
        if self.covered and framework_caller is None:
            self.covered.show(param, None)

    def clear(self, param: Tensor, *, set_to_zero: bool) -> None:
        self.due.pop(id(param), None)
        if self.covered:
            return self.covered.clear(param, set_to_zero=set_to_zero)
        Tensor.clear_gradient(param, set_to_zero)

    def before_assignment(self, param: Tensor) -> None:
        self.due.pop(id(param), None)

    def before_accumulation(self, param: Tensor) -> None:
        self.apply(param)

    def divide(self, param: Tensor, factor: float) -> None:
        self.due[id(param)] = self.due.get(id(param), 1) * factor
        self.apply(param)
