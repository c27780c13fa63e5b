"""The options of each parameter, read from the optimizer at every step because callbacks may change them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer_plugins.compat import optimizers
from trainer_plugins.compat.optimizers import Group, Optimizer
from trainer_plugins.compat.tensors import Tensor


class Scales(NamedTuple):
    """What unscaling and clipping do to each parameter's gradient: multiply it, then clamp it."""

    factor: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Settings:
    def __init__(self, optimizer: Optimizer, groups: Sequence[Group], params: Sequence[Tensor], group_of: Any) -> None:
        self.optimizer, self.groups, self.params = optimizer, groups, params
        self.group_of = np.array(group_of, np.int64)
        self._decay_filter: Any = None
        self._decays = np.ones(len(params), bool)

    def option(self, name: str) -> np.ndarray:
        """An option that belongs to the group, such as "beta1"."""
        return np.array([float(optimizers.option(self.optimizer, group, name)) for group in self.groups])[self.group_of]

    def rates(self) -> np.ndarray:
        """Each parameter's multiple of the learning rate."""
        try:
            return np.array([param.optimize_attr["learning_rate"] for param in self.params], np.float64)
        except (AttributeError, KeyError, TypeError):  # a plain tensor may be optimized too
            options = [getattr(param, "optimize_attr", None) or {} for param in self.params]
            return np.array([float(option.get("learning_rate", 1.0)) for option in options])

    def ratios(self) -> np.ndarray:
        ratio = optimizers.rate_ratio(self.optimizer)
        return np.ones(len(self.params)) if ratio is None else np.array([float(ratio(p)) for p in self.params])

    def decays(self) -> np.ndarray:
        """Whether AdamW's weight decay applies."""
        decays = optimizers.decay_filter(self.optimizer)
        if decays is None:
            return np.ones(len(self.params), bool)
        # The trainer's own filter searches a fixed list, which for many tensors takes longer than the update.
        is_fixed = getattr(decays, "__qualname__", "").startswith("Trainer.create_optimizer.")
        if decays is not self._decay_filter or not is_fixed:
            self._decay_filter, self._decays = decays, np.array([bool(decays(param.name)) for param in self.params])
        return self._decays

    def regularizers(self) -> tuple[list[Any], np.ndarray]:
        """The distinct regularizers, None among them, and each parameter's index into that list."""
        own = [getattr(param, "regularizer", None) for param in self.params]
        distinct = list(dict.fromkeys(own))
        index = np.zeros(len(own), np.int64)
        if len(distinct) > 1:
            numbers = {regularizer: number for number, regularizer in enumerate(distinct)}
            index = np.array([numbers[regularizer] for regularizer in own])
        return [regularizer or self.optimizer.regularization for regularizer in distinct], index

    def clipped(self) -> np.ndarray:
        return np.array([getattr(param, "need_clip", True) is not False for param in self.params])

    def kinds(self) -> np.ndarray:
        """Rows of numbers, one a parameter, that are equal for parameters which an operator treats alike."""
        regularizers, index = self.regularizers()
        numbers: dict[Any, int] = {}
        alike = np.array([numbers.setdefault(optimizers.penalty(r) or r, len(numbers)) for r in regularizers])
        has_own = [getattr(param, "regularizer", None) is not None for param in self.params]
        return np.column_stack([self.group_of, self.decays(), self.rates(), self.ratios(), alike[index], has_own])
