"""The loss scaler's private side."""

import gc
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

import paddle
from paddle import _C_ops
from paddle.amp.grad_scaler import OptimizerState

from trainer_plugins.compat.paddle import callers, grads, optimizers
from trainer_plugins.compat.paddle.tensors import Tensor, local
from trainer_plugins.foundation.patches import Patches, is_foreign

# Note [Master gradients under a loss scaler]
# `--amp_master_grad` moves each gradient to `param.main_grad`, and Paddle's plain scaler looks only at `param.grad`.
# So in fp16 the stock trainer updates with gradients that are still multiplied by the loss scale, and with infinite
# ones too. Only fleet's scalers look at both. With any flag of ours, master gradients are unscaled and searched for an
# overflow like any others: by the step where there is one, and otherwise by `show_main_grads`.

Scaler: TypeAlias = paddle.amp.AmpScaler
UNSCALE = "_unscale"
_MOST_OPERANDS = 4096  # past 6,143, CUDA's kernel does nothing and does not say so


def is_scaler(candidate: object) -> bool:
    return isinstance(candidate, paddle.amp.AmpScaler)


def all_enabled() -> list[Scaler]:
    """Every scaler of the process. Nothing else tells of one that a plain loop has only asked to unscale."""
    return [found for found in gc.get_objects() if issubclass(type(found), paddle.amp.AmpScaler) and found.is_enable()]


def has_unscaled(scaler: Scaler, optimizer: optimizers.AnyOptimizer) -> bool:
    return scaler._optimizer_states.get(id(optimizer), {}).get("state") is OptimizerState.UNSCALED


def is_plain(scaler: Scaler) -> bool:
    """Whether it unscales as `GradScaler` does. Fleet's scalers also talk to other ranks, and are left to do so."""
    return scaler.is_enable() and type(scaler)._unscale is paddle.amp.AmpScaler._unscale and UNSCALE not in vars(scaler)


def sees_main_grad(scaler: Scaler) -> bool:
    """Any other way to unscale than Paddle's plain one is fleet's, or the user's own."""
    return type(scaler)._unscale is not paddle.amp.AmpScaler._unscale or is_foreign(scaler, UNSCALE)


def show_main_grads(scaler: Scaler, patches: Patches) -> None:
    """Makes a plain scaler unscale master gradients too."""

    def unscale_all(original: Callable[..., None], optimizer: optimizers.AnyOptimizer) -> None:
        was_due = is_due(scaler, optimizer)
        original(optimizer)
        params = [param for param in optimizers.parameters(optimizer) if grads.has_main_grad(param)]
        if was_due and (found := [one for one in grads.read(params, main=True) if one is not None]):
            record_unscaled(scaler, optimizer, [overflow_of(scaler), *unscale(found, scale_of(scaler))])

    for name in unscaling_methods(scaler) if is_plain(scaler) else ():
        patches.wrap(scaler, name, unscale_all)


def unscaling_methods(scaler: Scaler) -> list[str]:
    """The public one calls that of its base class, and so passes by the instance's."""
    return [name for name in (UNSCALE, "unscale_") if hasattr(scaler, name)]


def is_due(scaler: Scaler, optimizer: optimizers.AnyOptimizer) -> bool:
    return scaler.is_enable() and scaler._optimizer_states[id(optimizer)]["state"] is OptimizerState.INIT


def scale_of(scaler: Scaler) -> Tensor:
    return local(scaler._scale)  # a distributed loss has converted it


def overflow_of(scaler: Scaler) -> Tensor:
    return scaler._found_inf


def record_unscaled(scaler: Scaler, optimizer: optimizers.AnyOptimizer, flags: Sequence[Tensor]) -> None:
    scaler._found_inf = reduce(paddle.logical_or, flags or [scaler._temp_found_inf_value_false])
    scaler._optimizer_states[id(optimizer)]["state"] = OptimizerState.UNSCALED


def add_overflow(optimizer: optimizers.AnyOptimizer, flags: Sequence[Tensor]) -> None:
    if flags:
        own = optimizers.take_overflow(optimizer)
        own = own if isinstance(own, Tensor) else paddle.full([1], bool(own), "bool")  # one of fleet's gives a number
        optimizer._set_auxiliary_var("found_inf", reduce(paddle.logical_or, flags, own))


def calling() -> Scaler | None:
    """The enabled scaler whose `step` or `minimize` is running, or None."""
    caller = callers.find(lambda owner: isinstance(owner, paddle.amp.AmpScaler) and owner.is_enable())
    return caller.owner if caller else None


def unscale(gradients: list[Tensor], scale: Tensor) -> list[Tensor]:
    """Divides gradients of one type in place. Returns flags, of which one is true if any of them is not finite."""
    batches = (gradients[start : start + _MOST_OPERANDS] for start in range(0, len(gradients), _MOST_OPERANDS))
    return [_C_ops.check_finite_and_unscale_(batch, scale)[1] for batch in batches]
