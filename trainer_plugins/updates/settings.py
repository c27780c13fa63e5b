"""The options of each parameter, read from the optimizer at every step because callbacks may change them."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from trainer_plugins.compat.paddle import optimizers
from trainer_plugins.compat.paddle.optimizers import Group, Optimizer
from trainer_plugins.compat.paddle.tensors import Tensor, number


class Scales(NamedTuple):
    """What unscaling and clipping do to each parameter's gradient: multiply it, then clamp it."""

    factor: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Settings:
    def __init__(
        self, optimizer: Optimizer, groups: Sequence[Group], params: Sequence[Tensor], group_of: Sequence[int]
    ) -> None:
        self.optimizer, self.groups, self.params = optimizer, groups, params
        self.group_of = np.array(group_of, np.int64)
        self._attributes: list[dict[str, Any]] = list(map(vars, params))
        self._known: dict[str, tuple[list[Any], Any]] = {}
        self._fixed_filter: Callable[[str], bool] | None = None
        self._decays, self._calls = np.ones(len(params), bool), 0

    def option(self, name: str) -> np.ndarray:
        """An option that belongs to the group, such as "beta1"."""
        values = [number(optimizers.option(self.optimizer, group, name)) for group in self.groups]
        return np.array(values)[self.group_of]

    def rates(self) -> np.ndarray:
        """Each parameter's multiple of the learning rate."""
        return self._each(optimizers.RATE, None, _rates)

    def ratios(self) -> np.ndarray:
        ratio = optimizers.rate_ratio(self.optimizer)
        return np.ones(len(self.params)) if ratio is None else np.array([number(ratio(p)) for p in self.params])

    def decays(self) -> np.ndarray:
        """Whether AdamW's weight decay applies."""
        decays = optimizers.decay_filter(self.optimizer)
        if decays is None:
            return np.ones(len(self.params), bool)
        if decays is self._fixed_filter:
            return self._decays
        # The trainer's own filter searches a list that never changes, which for many tensors takes longer than a step.
        if (names := optimizers.fixed_decay_names(decays)) is not None:
            self._fixed_filter, decays = decays, set(names).__contains__
        else:
            self._fixed_filter = None
        self._decays = np.array([bool(decays(param.name)) for param in self.params])
        return self._decays

    def regularizers(self) -> tuple[list[Any], np.ndarray]:
        """The distinct regularizers, None among them, and each parameter's index into that list."""
        distinct, index = self._each(optimizers.REGULARIZER, None, _distinct)
        return [regularizer or self.optimizer.regularization for regularizer in distinct], index

    def penalties(self) -> np.ndarray:
        """Two rows: the L1 and the L2 coefficient of each parameter's regularizer."""
        regularizers, index = self.regularizers()
        penalties = [optimizers.penalty(regularizer) for regularizer in regularizers]
        if None in penalties:
            raise RuntimeError("The host update has no kernel for a custom regularizer. Use --offload_update device.")
        return np.array(penalties)[index].T

    def step_count(self) -> int:
        """Of the optimizer's schedule, which checkpoints hold. Without one it counts these calls."""
        self._calls += 1
        return optimizers.scheduled_steps(self.optimizer) or self._calls

    def clipped(self) -> np.ndarray:
        return self._each(
            optimizers.NEEDS_CLIP, True, lambda values: np.array([value is not False for value in values])
        )

    def kinds(self) -> np.ndarray:
        """Rows of numbers, one a parameter, that are equal for parameters which an operator treats alike."""
        regularizers, index = self.regularizers()
        numbers: dict[Any, int] = {}
        alike = np.array([numbers.setdefault(optimizers.penalty(r) or r, len(numbers)) for r in regularizers])
        has_own = [getattr(param, optimizers.REGULARIZER, None) is not None for param in self.params]
        return np.column_stack([self.group_of, self.decays(), self.rates(), self.ratios(), alike[index], has_own])

    def _each(self, attribute: str, default: Any, convert: Callable[[list[Any]], Any]) -> Any:
        """An attribute of every parameter, converted. Comparing with the last step's is quicker than converting."""
        values = list(map(dict.get, self._attributes, repeat(attribute), repeat(default)))
        if attribute not in self._known or values != self._known[attribute][0]:
            self._known[attribute] = [_snapshot(value) for value in values], convert(values)
        return self._known[attribute][1]


def _snapshot(value: Any) -> Any:
    """A rate may be a tensor, which changes in place."""
    if isinstance(value, dict):
        return {key: number(item) if isinstance(item, Tensor) else item for key, item in value.items()}
    return value


def _rates(options: list[dict[str, Any] | None]) -> np.ndarray:
    return np.array([number((option or {}).get("learning_rate", 1.0)) for option in options])


def _distinct(values: list[Any]) -> tuple[list[Any], np.ndarray]:
    numbers: dict[Any, int] = {}
    index = np.array([numbers.setdefault(value, len(numbers)) for value in values])
    return list(numbers), index
