"""Adds up the gradients of several micro-batches on the device, so that they leave it once."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from trainer_plugins.compat.paddle import grads
from trainer_plugins.compat.paddle.tensors import Tensor

K = TypeVar("K", bound=Hashable)


class RoundSums(Generic[K]):
    """In fp32, or fp64 if the gradients are. `send` gets a key, such as a parameter's index, and its sum."""

    def __init__(self, send: Callable[[K, Tensor], None]) -> None:
        self._send = send
        self._sums: dict[K, Tensor] = {}

    def add(self, key: K, values: Tensor) -> None:
        self._sums[key] = grads.summed(self._sums.get(key), values)

    def has_any(self) -> bool:
        return bool(self._sums)

    def send_all(self) -> None:
        for key in list(self._sums):
            self._send(key, self._sums.pop(key))
