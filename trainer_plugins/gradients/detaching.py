"""Detaches gradients from their parameters, so that nothing but the caller keeps their memory.

Even a silenced `DataParallel` keeps the last gradient that its hook saw on each parameter, so it is shown a decoy.
Paddle 3 can run that hook a second time. On Paddle 2 the decoy has to arrive in the gradient's place.
"""

from collections.abc import Callable, Sequence
from functools import partial

import paddle

from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle import grads, meshes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import gradient_hooks, hook_errors


class Detacher:
    """`wrapped` says that the trainer's `DataParallel` has hooks on the parameters."""

    def __init__(self, params: Sequence[Tensor], *, wrapped: bool) -> None:
        self._params = params
        self._again = wrapped and not versions.is_paddle_2()
        self._swapped: dict[int, tuple[Tensor, Tensor]] = {}  # a gradient and its decoy
        self._swaps = _swap_hooks(params, self._swapped) if wrapped and not self._again else []
        # A hook that comes after the swap would look at the decoy.
        self._hook_counts = list(map(gradient_hooks.foreign_hook_count, params)) if self._swaps else []
        self.busy = False  # while it is, the parameter's backward hooks are looking at a decoy

    def find(self, index: int) -> Tensor | None:
        """The gradient that has just arrived."""
        found = grads.of(self._params[index])
        if index not in self._swapped:
            return found
        gradient, decoy = self._swapped.pop(index)
        has_late_hook = gradient_hooks.foreign_hook_count(self._params[index]) > self._hook_counts[index]
        if has_late_hook or found is None or found.data_ptr() != decoy.data_ptr():
            raise RuntimeError(
                f"A gradient hook was registered on {self._params[index].name} after training began, which with "
                "offloaded or sharded gradients needs Paddle 3. Register it before train()."
            )
        return gradient

    def detach(self, index: int, gradient: Tensor) -> None:
        """Clearing the parameter's `gradient` itself would empty it for a hook or a `PyLayer` that shares it."""
        param = self._params[index]
        if "main_grad" in vars(param):
            return grads.unbind(param)
        if self._again:
            Tensor._copy_gradient_from(param, paddle.empty([1], param.dtype))
            self.busy = True
            try:
                param._apply_backward_hook()
            finally:
                self.busy = False
        elif gradient.dtype != param.dtype:  # Paddle's `master_grad` has cast it, and the parameter would refuse it
            Tensor._copy_gradient_from(param, paddle.empty([1], param.dtype))
        elif gradient.is_dense():
            Tensor._copy_gradient_from(param, tensors.reshaped(gradient, gradient.shape))
        else:
            Tensor._copy_gradient_from(
                param, meshes.like(gradient, tensors.shaped(gradient, tensors.own_shape(gradient)))
            )
        Tensor.clear_gradient(param, False)

    def release(self) -> None:
        while self._swaps:
            self._swaps.pop()()


def _swap_hooks(params: Sequence[Tensor], swapped: dict[int, tuple[Tensor, Tensor]]) -> list[Callable[[], object]]:
    """Returns the functions that remove them."""

    @hook_errors.noting
    def swap(index: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not tensors.has_memory(gradient) or grads.of(params[index]) is not None:
            return None
        swapped[index] = gradient, paddle.zeros([1], gradient.dtype)
        return swapped[index][1]

    plain = ((index, param) for index, param in enumerate(params) if not grads.has_main_grad(param))
    return [param.register_hook(partial(swap, index)).remove for index, param in plain]
