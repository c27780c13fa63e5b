"""A micro-batch that waits for the others of its step."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.schedules.reach import Doubt
from trainer_plugins.training.batches import size_of


class MicroBatch:
    """It has a copy of the inputs, since a loader may fill the same ones again.

    Raises:
        Doubt: They hold more than plain data.
    """

    def __init__(self, training_step: Callable[[Any], Any], inputs: object) -> None:
        self._training_step, self._inputs = training_step, _copied(inputs)
        self.size, self.dimensions = size_of(inputs), _dimensions(inputs)

    def run(self) -> Any:
        """Returns the loss."""
        return self._training_step(self._inputs)

    def attempt(self) -> Any:
        """The same, and it may be run again: the trainer takes the labels out of what it is given."""
        return self._training_step(_copied(self._inputs))


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor) and value.stop_gradient:
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict | UserDict):  # a copy of any other mapping might share its items with it
        twin: Any = copy.copy(value)
        twin.update({key: _copied(item) for key, item in value.items()})
        return twin
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if value is None or isinstance(value, int | float | str | bytes | np.generic):
        return value
    raise Doubt(f"a batch holds a {type(value).__name__}, which cannot be put by")


def _dimensions(value: object) -> list[int]:
    """The numbers from which the shapes of activations are usually made: each axis, and the count of tokens."""
    if isinstance(value, Mapping | list | tuple):
        return [
            size for item in (value.values() if isinstance(value, Mapping) else value) for size in _dimensions(item)
        ]
    shape = list(value.shape) if isinstance(value, Tensor | np.ndarray) else []
    return [*shape, shape[0] * shape[1]] if len(shape) > 1 else shape
