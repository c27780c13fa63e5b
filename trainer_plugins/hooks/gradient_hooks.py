"""Hooks on gradients. Their errors reach the caller of `backward`: see Note [Errors in hooks]."""

from collections.abc import Callable, Sequence
from typing import Any

from trainer_plugins.compat.paddle import grads
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import backward, hook_errors

_OWN_HOOKS = "_trainer_plugins_hooks"


def before_accumulation(params: Sequence[Tensor], method: Callable[[int, Tensor | None], None]) -> list[Any]:
    """Calls `method` with a parameter's index and its finished gradient, before that is added. Returns the handles.

    The gradient may be None, or have no values. The method is held weakly.
    """
    hook = hook_errors.of_method(method, has_result=True)
    return [_register(param, hook(index)) for index, param in enumerate(params)]


def on_gradient(tensor: Tensor, hook: Callable[[Tensor], None]) -> None:
    """For a computed tensor, with whose graph the hook goes."""
    Tensor._register_grad_hook(tensor, hook)


def has_foreign_hooks(param: Tensor) -> bool:
    return foreign_hook_count(param) > 0


def foreign_hook_count(param: Tensor) -> int:
    """How many gradient hooks other code, `amp_master_grad` aside, has ever given it. Paddle numbers them."""
    handle = _register(param, lambda _: None)
    handle.remove()
    return handle._hook_id + 1 - vars(param)[_OWN_HOOKS] - grads.has_main_grad(param)


def _register(param: Tensor, hook: Callable[[Tensor | None], None]) -> Any:
    backward.watch()
    vars(param)[_OWN_HOOKS] = vars(param).get(_OWN_HOOKS, 0) + 1
    return param.register_hook(hook)


def after_accumulation(params: Sequence[Tensor], method: Callable[[int], None], keys: Sequence[int] = ()) -> None:
    """Calls `method` with a parameter's key or index when its gradient has been added, after the user's hooks.

    These hooks cannot be removed. They fall silent when the method's object is gone.
    """
    backward.watch()
    hook = hook_errors.of_method(method, has_result=False)
    for index, param in zip(keys or range(len(params)), params, strict=True):
        param._register_backward_hook(hook(index))
