"""Noticing that other code has changed a tensor which we have lent it."""

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks.interception import Effect
from trainer_plugins.memory.link import Link


class Edits:
    """Paddle counts the operators that work in place, also through views. It does not count `copy_` or `set_value`."""

    __slots__ = ("_link", "_pristine", "_stamp", "_tensor", "_written")

    def __init__(self, tensor: Tensor, link: Link) -> None:
        self._tensor, self._link, self._stamp = tensor, link, tensors.stamp(tensor)
        self._written = False
        self._pristine: np.ndarray | None = None

    def expect(self, effect: Effect) -> None:
        """A method of the tensor is about to run."""
        if effect is Effect.SHARES and self._pristine is None and not self._written:
            self._pristine = self._link.host_bytes(self._tensor)
        self._written |= effect is Effect.WRITES

    def found(self) -> bool:
        if self._written or tensors.stamp(self._tensor) != self._stamp:
            return True
        return self._pristine is not None and not np.array_equal(self._pristine, self._link.host_bytes(self._tensor))
