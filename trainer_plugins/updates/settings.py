"""The options of a lane's parameters, as arrays. Each step reads them again: see Note [Steps that repeat]."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from trainer_plugins.compat.paddle import devices, optimizers
from trainer_plugins.compat.paddle.optimizers import Group, Optimizer
from trainer_plugins.compat.paddle.tensors import Tensor, number
from trainer_plugins.foundation.memo import Memo


class Scales(NamedTuple):
    """What unscaling and clipping do to each parameter's gradient: multiply it, then clamp it."""

    factor: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Settings:
    """Each method answers for this moment. Its array has a value for each of `params`, and must not be written to."""

    def __init__(
        self, optimizer: Optimizer, groups: Sequence[Group], params: Sequence[Tensor], group_of: Sequence[int]
    ) -> None:
        self.optimizer, self.groups, self.params = optimizer, groups, params
        self.group_of = np.array(group_of, np.int64)
        self.device = devices.kind()
        self.ones, self.zeros = np.ones(len(params)), np.zeros(len(params))
        self._attributes: list[dict[str, Any]] = list(map(vars, params))
        self._memo = Memo()
        self._rate_dicts: list[dict[str, Any] | None] = []  # copies of those from which `_rates` was made
        self._rates = self._decays = self.ones
        self._fixed_filter: Callable[[str], bool] | None = None
        self._calls = 0

    def option(self, name: str, dtype: type | np.dtype = float) -> np.ndarray:
        """An option that belongs to the group, such as "beta1"."""
        values = [number(optimizers.option(self.optimizer, group, name)) for group in self.groups]
        return self._memo.get((name, dtype), values, lambda: np.array(values, dtype)[self.group_of])

    def rates(self) -> np.ndarray:
        """Each parameter's multiple of the learning rate. It is in a dict, which code changes in place."""
        found = self._of_each(optimizers.RATE)
        if found != self._rate_dicts:
            self._rate_dicts = list(map(_snapshot, found))
            self._rates = np.array([number((one or {}).get("learning_rate", 1.0)) for one in found])
        return self._rates

    def ratios(self) -> np.ndarray:
        """What AdamW's `lr_ratio` says."""
        ratio = optimizers.rate_ratio(self.optimizer)
        return self.ones if ratio is None else np.array([number(ratio(p)) for p in self.params])

    def decays(self) -> np.ndarray:
        """1 where AdamW's weight decay applies, and 0 elsewhere."""
        decays = optimizers.decay_filter(self.optimizer)
        if decays is None:
            return self.ones
        if decays is self._fixed_filter:
            return self._decays
        # The trainer's own filter searches a list that never changes, which for many tensors takes longer than a step.
        if (names := optimizers.fixed_decay_names(decays)) is not None:
            self._fixed_filter, decays = decays, set(names).__contains__
        else:
            self._fixed_filter = None
        self._decays = np.array([bool(decays(param.name)) for param in self.params], float)
        return self._decays

    def regularizers(self) -> tuple[list[Any], np.ndarray]:
        """The distinct regularizers that apply, None among them, and each parameter's index into that list."""
        return self._applying(self._of_each(optimizers.REGULARIZER))

    def has_own_regularizer(self) -> np.ndarray:
        own = self._of_each(optimizers.REGULARIZER)
        return self._memo.get("has own", own, lambda: np.array([one is not None for one in own]))

    def penalties(self) -> np.ndarray:
        """Two rows: the L1 and the L2 coefficient of each parameter's regularizer."""
        own = self._of_each(optimizers.REGULARIZER)
        regularizers, index = self._applying(own)
        penalties = list(map(optimizers.penalty, regularizers))
        if None in penalties:
            raise RuntimeError("The host update has no kernel for a custom regularizer. Use --offload_update device.")
        return self._memo.get("penalties", (penalties, own), lambda: np.array(penalties)[index].T.copy())

    def step_count(self) -> int:
        """The steps of the optimizer's schedule, which checkpoints hold. Without a schedule it counts these calls."""
        self._calls += 1
        return optimizers.scheduled_steps(self.optimizer) or self._calls

    def clipped(self) -> np.ndarray:
        """False for a parameter that asks to be left out of clipping."""
        needs = self._of_each(optimizers.NEEDS_CLIP)
        return self._memo.get("clipped", needs, lambda: np.array([need is not False for need in needs]))

    def kinds(self) -> np.ndarray:
        """Rows of numbers, one a parameter, that are equal for parameters which an operator treats alike."""
        regularizers, index = self.regularizers()
        numbers: dict[Any, int] = {}
        alike = np.array([numbers.setdefault(optimizers.penalty(r) or r, len(numbers)) for r in regularizers])
        has_own = self.has_own_regularizer()
        return np.column_stack([self.group_of, self.decays(), self.rates(), self.ratios(), alike[index], has_own])

    def _of_each(self, attribute: str) -> list[Any]:
        return list(map(dict.get, self._attributes, repeat(attribute)))

    def _applying(self, own: list[Any]) -> tuple[list[Any], np.ndarray]:
        """A parameter with no regularizer of its `own` gets the optimizer's."""
        distinct, index = self._memo.get("regularizers", own, lambda: _distinct(own))
        return [regularizer or self.optimizer.regularization for regularizer in distinct], index


def _snapshot(options: dict[str, Any] | None) -> dict[str, Any] | None:
    """A rate may be a tensor, which changes in place."""
    if options is None:
        return None
    return {key: number(item) if isinstance(item, Tensor) else item for key, item in options.items()}


def _distinct(values: list[Any]) -> tuple[list[Any], np.ndarray]:
    numbers: dict[Any, int] = {}
    index = np.array([numbers.setdefault(value, len(numbers)) for value in values])
    return list(numbers), index
