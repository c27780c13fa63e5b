"""Gradients that other code keeps after we have taken them off their parameters."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from trainer_plugins.compat.paddle import grads, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.log import logger
from trainer_plugins.gradients import holders
from trainer_plugins.memory.link import Link

# Note [A gradient in other hands]
# Code may keep `param.grad`, `param.main_grad` or a view of one, and read it at any later time. Under stock it sees:
# - until the gradient is cleared: each micro-batch added, and the division, unscaling and global clip, all in place;
# - after `clear_grad()`: zeros for good, since the next pass gives the parameter a new tensor. A `main_grad` instead
#   stays the parameter's, and goes on as above;
# - after `clear_grad(set_to_zero=False)`: an empty tensor, while a view keeps the last values.
# A taken gradient was only a copy, so `Kept` repeats each of these on it. A flat one is the real thing, so `Handouts`
# cuts it off from the buffer before that is used again.
# On several ranks, stock would also average it at the end of a backward pass, which we put off. So one that is still
# live when a pass begins *expires*: reading it raises. A view cannot be made to raise, and stops the run at once.


class Kept:
    """`changed` gets a parameter's index and the host values that other code has written to its kept gradient."""

    def __init__(self, params: Sequence[Tensor], link: Link, changed: Callable[[int, Tensor], None]) -> None:
        self._params, self._link, self._changed = params, link, changed
        self._gradients: dict[int, Tensor] = {}
        self._checksums: dict[int, int] = {}  # many ways to write a tensor leave no other trace

    def __contains__(self, index: int) -> bool:
        return index in self._gradients

    def indices(self) -> list[int]:
        return list(self._gradients)

    def add(self, index: int, gradient: Tensor, checksum: int) -> None:
        self._gradients[index], self._checksums[index] = gradient, checksum

    def pop(self, index: int) -> tuple[Tensor, int]:
        return self._gradients.pop(index), self._checksums.pop(index)

    def take_changes(self) -> None:
        """Comes before each change of ours. It also forgets those that nobody holds any more."""
        for index in self.indices():
            values = self._on_host(index)
            if (checksum := tensors.checksum(values)) != self._checksums[index]:
                self._checksums[index] = checksum
                self._changed(index, values)
            if not holders.is_held_beside(self._gradients, index):
                self.pop(index)

    def assign(self, index: int, values: Tensor) -> None:
        """`values` are in host memory."""
        values = tensors.converted(values, tensors.dtype_name(self._gradients[index].dtype))
        self._link.copy(tensors.flat(self._gradients[index]), values)
        self._checksums[index] = tensors.checksum(values)

    def multiply(self, factors: np.ndarray) -> None:
        for index, gradient in self._gradients.items():
            grads.scaled(tensors.alias(gradient), float(factors[index]))
            self._checksums[index] = tensors.checksum(self._on_host(index))

    def clear(self, index: int, *, set_to_zero: bool) -> None:
        if not set_to_zero:
            return holders.empty(self.pop(index)[0], self._params[index])
        tensors.alias(self._gradients[index]).zero_()
        if grads.has_main_grad(self._params[index]):
            self._checksums[index] = tensors.checksum(self._on_host(index))
        else:
            self.pop(index)

    def expire(self, index: int) -> None:
        gradient, _ = self.pop(index)
        if holders.has_views(gradient):
            raise stale_view(self._params[index].name)
        expire(gradient)

    def _on_host(self, index: int) -> Tensor:
        return self._link.host_copy(tensors.contiguous(self._gradients[index]))


_REMEDY = "Get the gradient from its parameter each time, or keep a clone()."


def expire(gradient: Tensor) -> None:
    holders.spoil(gradient)
    _explain_expiry()


@cache
def _explain_expiry() -> None:
    """Paddle's own error will only speak of an invalid tensor."""
    logger.warning(
        "Your code holds a gradient that the ranks are about to change, so reading it now raises an error. %s",
        _REMEDY,
    )


def stale_view(name: str) -> RuntimeError:
    return RuntimeError(
        f"Your code holds a view of the gradient of {name}, which the ranks are about to change. The view cannot "
        f"follow that. {_REMEDY}"
    )
