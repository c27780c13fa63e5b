"""A parameter's gradient, wherever Paddle keeps it, and the operators that measure one.

Note [Two ways to a gradient]
A parameter whose gradient is offloaded, sharded or flat has a *keeper* (`hooks/interception.py`). Reading `param.grad`
calls the keeper first, which may bring the gradient to the device, average it over the ranks, or note that other code
holds it. That is right for the user's code. But the keepers and the step need what is really on the parameter, and
through `param.grad` they would call themselves. So the functions here go round the keeper, by way of the class `Tensor`
and of `vars(param)`. The one exception is `as_users_get_it`.
"""

from collections.abc import Sequence

import paddle
from paddle import _C_ops
from paddle.base import core
from paddle.nn import clip

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor, dtype_name

_WIDENED_AT_ONCE, _WIDENED_PARTS = 1 << 18, 8  # a large gradient is cast in parts, to save the room for its copy
_own_gradient = Tensor.grad.__get__


def has_main_grad(param: Tensor) -> bool:
    """Under `amp_master_grad`, a hook moves the gradient to `param.main_grad`, in fp32."""
    return "main_grad" in vars(param)


def expected_dtype(param: Tensor) -> str:
    """The type that the backward pass will give its gradient."""
    return "float32" if has_main_grad(param) else dtype_name(param.dtype)


def read(params: Sequence[Tensor], *, main: bool) -> list[Tensor | None]:
    """`of` for many parameters, with None for a frozen one. `main` says whether they all `has_main_grad`."""
    if main:
        return [None if param.stop_gradient else vars(param)["main_grad"] for param in params]
    return core.eager.get_all_grads(params)


def of(param: Tensor) -> Tensor | None:
    """What is on the parameter now, or None if that is nothing or has been released."""
    gradient = vars(param)["main_grad"] if "main_grad" in vars(param) else _own_gradient(param)
    if gradient is None or gradient._is_initialized():
        return gradient
    if not gradient.is_dist():
        return None
    # A distributed gradient has no values on the ranks outside its mesh, but exists. Inside, it has been released.
    return None if paddle.distributed.get_rank() in gradient.process_mesh.process_ids else gradient


def as_users_get_it(param: Tensor) -> Tensor | None:
    """The gradient as the user's code would read it: its keeper first makes it complete and puts it on the parameter.

    Call it before a parameter goes to code that reads gradients from C++, where no keeper is called.
    """
    return param.main_grad if has_main_grad(param) else param.grad


def bind(param: Tensor, gradient: Tensor) -> None:
    """Makes `gradient` the tensor into which the backward pass adds."""
    if has_main_grad(param):
        vars(param)["main_grad"] = gradient
    else:
        Tensor._copy_gradient_from(param, gradient)
        param._unset_fake_empty()  # after `clear_grad`, Paddle would replace the tensor instead


def clear(param: Tensor, *, set_to_zero: bool) -> None:
    """What the stock `clear_grad` does to one parameter."""
    if param.stop_gradient:
        return
    if not has_main_grad(param):
        Tensor.clear_gradient(param, set_to_zero)
    elif (gradient := of(param)) is not None:
        vars(param)["main_grad"] = gradient.zero_() if set_to_zero else None


def unbind(param: Tensor) -> None:
    """Leaves the parameter with no gradient. Except for a `main_grad`, that also empties any handle on the old one."""
    if has_main_grad(param):
        vars(param)["main_grad"] = None
    else:
        Tensor.clear_gradient(param, False)


def squared_norm(gradient: Tensor) -> Tensor:
    """As the stock clip computes it: of shape [1], and in the gradient's type unless the user asked for fp32."""
    if gradient.is_selected_rows():
        gradient = clip.merge_selected_rows(gradient)._get_tensor_from_selected_rows()
    return clip._squared_l2_norm(gradient)


def summed(total: Tensor | None, gradient: Tensor) -> Tensor:
    """Adds a contiguous gradient to `total` in place, or starts a total: in fp32, or fp64 if the gradient is."""
    is_wide = gradient.element_size() >= 4
    if total is None:  # the backward pass may have given the same memory to another tensor as its gradient
        return gradient.clone() if is_wide else gradient.astype(paddle.float32)
    if is_wide or (length := tensors.count(gradient)) <= _WIDENED_AT_ONCE:
        return total.add_(gradient if is_wide else gradient.astype(paddle.float32))
    step = max(_WIDENED_AT_ONCE, -(-length // _WIDENED_PARTS))
    for start in range(0, length, step):
        part, values = (tensors.view(one, start, min(step, length - start)) for one in (total, gradient))
        part.add_(values.astype(paddle.float32))
    return total


def scaled(gradient: Tensor, factor: float) -> Tensor:
    """The gradient times `factor`: in place if it is dense, and as a new tensor if it is sparse."""
    if gradient.is_selected_rows():
        return paddle.scale(gradient, factor)
    return _C_ops.scale_(gradient, factor, 0.0, True)
