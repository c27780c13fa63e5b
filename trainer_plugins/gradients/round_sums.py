"""Adds up the gradients of several micro-batches on the device, so that they leave it once."""

from collections.abc import Callable

from trainer_plugins.compat.paddle import grads
from trainer_plugins.compat.paddle.tensors import Tensor


class RoundSums:
    """In fp32, or fp64 if the gradients are. `send` gets a parameter's index and its sum."""

    def __init__(self, send: Callable[[int, Tensor], None]) -> None:
        self._send = send
        self._sums: dict[int, Tensor] = {}

    def add(self, index: int, values: Tensor) -> None:
        self._sums[index] = grads.summed(self._sums.get(index), values)

    def has_any(self) -> bool:
        return bool(self._sums)

    def send_all(self) -> None:
        for index in list(self._sums):
            self._send(index, self._sums.pop(index))
