"""Gradients that are kept elsewhere, put back on their parameters while other code wants them."""

from collections.abc import Callable

import paddle

from trainer_plugins.compat.paddle import grads, meshes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.gradients import holders
from trainer_plugins.gradients.gradients import Expected
from trainer_plugins.gradients.kept import Kept
from trainer_plugins.memory.link import Link


class BorrowedGradients:
    """`changed` gets a parameter's index and what other code has made of its gradient: host values, or None.

    A loan that other code still holds when it ends becomes `kept`, and is the one that is lent the next time.
    """

    def __init__(self, expected: Expected, link: Link, changed: Callable[[int, Tensor | None], None]) -> None:
        self._params, self._dtype, self._link, self._changed = expected.params, expected.form, link, changed
        self._borrowed: dict[int, int] = {}  # their checksums: many ways to write a tensor leave no other trace
        self._next_sweep = 0
        self.kept = Kept(self._params, link, changed)

    def __contains__(self, index: int) -> bool:
        return index in self._borrowed

    def lend(self, index: int, values: Tensor) -> None:
        """`values` are in host memory."""
        param = self._params[index]
        if index in self.kept:
            gradient, self._borrowed[index] = self.kept.pop(index)
            return grads.bind(param, gradient)
        values = tensors.converted(values, self._dtype)
        if len(self._borrowed) >= self._next_sweep:  # the more of them last, the less often it looks
            self._take_back([other for other in self._borrowed if not self._is_referred_to(other)])
            self._next_sweep = len(self._borrowed) * 9 // 8
        try:
            self._bind(param, values)
        except MemoryError as error:
            raise no_room(param.name, len(self._borrowed)) from error
        self._borrowed[index] = tensors.checksum(values)

    def recall(self) -> None:
        self.kept.take_changes()
        self._take_back(list(self._borrowed))
        self._next_sweep = 0

    def clear(self, index: int | None = None, *, set_to_zero: bool) -> None:
        """Ends one loan, or all, with any changes, because the gradient is cleared."""
        for lent in list(self._borrowed) if index is None else self._borrowed.keys() & {index}:
            self._end(lent, self._borrowed[lent])
        for kept in self.kept.indices():
            if index in (None, kept):
                self.kept.clear(kept, set_to_zero=set_to_zero)

    def _bind(self, param: Tensor, values: Tensor) -> None:
        gradient = paddle.empty(tensors.own_shape(param), self._dtype)
        self._link.copy(gradient, values)
        grads.bind(param, meshes.like(param, gradient))

    def _is_referred_to(self, index: int) -> bool:
        return self._params[index].is_dist() or holders.is_held(self._params[index])

    def _end(self, index: int, checksum: int) -> None:
        del self._borrowed[index]
        if holders.is_held(param := self._params[index]):
            self.kept.add(index, holders.take_off(param), checksum)
        else:
            grads.unbind(param)

    def _take_back(self, indices: list[int]) -> None:
        for index in indices:
            values, before = self._on_host(index), self._borrowed[index]
            checksum = before if values is None else tensors.checksum(values)
            self._end(index, checksum)
            if values is None or checksum != before:
                self._changed(index, values)

    def _on_host(self, index: int) -> Tensor | None:
        gradient = grads.of(self._params[index])
        return None if gradient is None else self._link.host_copy(tensors.contiguous(gradient))


def no_room(name: str, held: int) -> MemoryError:
    return MemoryError(
        f"The device has no room for the gradient of {name} beside the {held} others that the code holds. To clip them "
        "all, use --max_grad_norm, which needs no such room. Otherwise go over them one at a time, and keep none."
    )
