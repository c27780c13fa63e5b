"""Adds up the gradients of several micro-batches on the device, so that they leave it once."""

from collections.abc import Callable

import paddle

from trainer_plugins.compat.paddle.tensors import Tensor


class RoundSums:
    """In fp32, or fp64 if the gradients are. `send` gets a parameter's index and its sum."""

    def __init__(self, send: Callable[[int, Tensor], None]) -> None:
        self._send = send
        self._sums: dict[int, Tensor] = {}

    def add(self, index: int, values: Tensor) -> None:
        wide = values if values.element_size() >= 4 else values.astype(paddle.float32)
        if index in self._sums:
            self._sums[index].add_(wide)
        else:  # the backward pass may have given the same memory to another tensor as its gradient
            self._sums[index] = wide.clone() if wide is values else wide

    def has_any(self) -> bool:
        return bool(self._sums)

    def send_all(self) -> None:
        for index in list(self._sums):
            self._send(index, self._sums.pop(index))
