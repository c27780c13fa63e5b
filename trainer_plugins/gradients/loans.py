"""Gradients that are kept elsewhere, put back on their parameters while other code wants them."""

from collections.abc import Callable
from typing import NamedTuple

import paddle

from trainer_plugins.compat import grads, meshes, references, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.gradients.gradients import Expected
from trainer_plugins.memory.link import Link


class _Loan(NamedTuple):
    checksum: int  # many ways to write a tensor leave no other trace
    references: tuple[int, ...]


class Loans:
    """`changed` gets a parameter's index and what other code has made of its gradient: host values, or None."""

    def __init__(self, expected: Expected, link: Link, changed: Callable[[int, Tensor | None], None]) -> None:
        self._params, self._dtype, self._link, self._changed = expected.params, expected.form, link, changed
        self._loans: dict[int, _Loan] = {}
        self._next_sweep = 0

    def __contains__(self, index: int) -> bool:
        return index in self._loans

    def lend(self, index: int, values: Tensor) -> None:
        """`values` are in host memory."""
        param, values = self._params[index], tensors.converted(values, self._dtype)
        if len(self._loans) >= self._next_sweep:  # the more of them last, the less often it looks
            self._take_back([other for other in self._loans if not self._is_referred_to(other)])
            self._next_sweep = len(self._loans) * 9 // 8
        try:
            self._bind(param, values)
        except MemoryError as error:
            raise no_room(param.name, len(self._loans)) from error
        self._loans[index] = _Loan(tensors.checksum(values), self._references(index))

    def recall(self) -> None:
        self._take_back(list(self._loans))
        self._next_sweep = 0

    def cancel(self, index: int | None = None) -> None:
        """Forgets one loan, or all, with any changes."""
        for lent in list(self._loans) if index is None else self._loans.keys() & {index}:
            del self._loans[lent]
            grads.unbind(self._params[lent])

    def _bind(self, param: Tensor, values: Tensor) -> None:
        gradient = paddle.empty(tensors.own_shape(param), self._dtype)
        self._link.copy(gradient, values)
        grads.bind(param, meshes.like(param, gradient))

    def _references(self, index: int) -> tuple[int, ...]:
        gradient = grads.of(self._params[index])
        return references.of_gradient(gradient) if gradient is not None and gradient.is_dense() else ()

    def _is_referred_to(self, index: int) -> bool:
        counts = zip(self._references(index), self._loans[index].references, strict=False)
        return self._params[index].is_dist() or any(now > before for now, before in counts)

    def _take_back(self, indices: list[int]) -> None:
        for index in indices:
            gradient, checksum = grads.of(self._params[index]), self._loans[index].checksum
            values = None if gradient is None else self._link.host_copy(tensors.contiguous(gradient))
            self.cancel(index)
            if values is None or tensors.checksum(values) != checksum:
                self._changed(index, values)


def no_room(name: str, held: int) -> MemoryError:
    return MemoryError(
        f"The device has no room for the gradient of {name} beside the {held} others that the code holds. To clip them "
        "all, use --max_grad_norm, which needs no such room. Otherwise go over them one at a time, and keep none."
    )
