"""Tells flat gradients when other code takes or clears one of them.

On one rank with nothing offloaded, a flat gradient is always in place, and needs no `GradientAccess`. But it is a view
of a buffer that the next step uses again, so `FlatGradients` has to know which views are in other hands.
"""

import weakref

from trainer_plugins.compat.paddle import grads
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.gradients.flat_gradients import FlatGradients
from trainer_plugins.hooks import interception
from trainer_plugins.hooks.interception import GradientKeeper


class FlatWatcher(GradientKeeper):
    """See Note [A gradient in other hands]."""

    only_watches = True

    def __init__(self, gradients: FlatGradients) -> None:
        self._gradients = weakref.ref(gradients)  # Python cannot collect a cycle through a tensor's attributes
        self._indices = {id(param): index for index, param in enumerate(gradients.params)}
        for param in gradients.params:
            interception.keep_gradient(param, self)

    def show(self, param: Tensor, framework_caller: object | None) -> None:
        if gradients := self._gradients():
            gradients.show(self._indices[id(param)])

    def clear(self, param: Tensor, *, set_to_zero: bool) -> None:
        if gradients := self._gradients():
            gradients.before_clearing([self._indices[id(param)]], set_to_zero=set_to_zero)
        Tensor.clear_gradient(param, set_to_zero)

    def before_accumulation(self, param: Tensor) -> None:
        return

    def divide(self, param: Tensor, factor: float) -> None:
        grads.scaled(grads.of(param), factor)

    def release(self) -> None:
        for param in gradients.params if (gradients := self._gradients()) else ():
            interception.keep_gradient(param, None)
