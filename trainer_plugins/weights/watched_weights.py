"""Levels 1 and 2: every rank has the whole weights and updates a share, so a change has to be the same on all."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import interception
from trainer_plugins.hooks.interception import Effect, ValueKeeper

T = TypeVar("T")


class WatchedWeights(ValueKeeper):
    def __init__(self, params: Sequence[Tensor]) -> None:
        self.params = params
        self._indices = {id(param): index for index, param in enumerate(params)}
        self.changed: set[int] = set()  # the parameters that other code may have changed
        for param in params:
            interception.keep_values(param, self, only_changes=True)

    def around(self, tensor: Tensor, effect: Effect, method: Callable[[], T]) -> T:
        if effect is not Effect.READS:
            self.changed.add(self._indices[id(tensor)])
        return method()

    def release(self) -> None:
        for param in self.params:
            interception.keep_values(param, None)
