"""An optimizer's wrappers, groups and options, and a call of its own operator."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import paddle
from paddle.base.layer_helper import LayerHelper
from paddle.optimizer import Optimizer

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle.tensors import Tensor, number, opened
from trainer_plugins.foundation.patches import is_foreign

RATE, REGULARIZER, NEEDS_CLIP = "optimize_attr", "regularizer", "need_clip"  # attributes of a parameter
APPLY = "_apply_optimize"  # every wrapper and every `step` hands its gradients to this method
CREATE_STATE = "_create_accumulators"
_REPLACED = (APPLY, "_create_optimization_pass", "append_regularization_ops")
_ABSENT = object()
_HOMES = ("paddle.optimizer.", "paddle.incubate.optimizer.", "paddlenlp.utils.")
_NO_PART_OF_THE_UPDATE = {
    "state_dict",
    "set_state_dict",
    "load_state_dict",
    "clear_grad",
    "zero_grad",
    "set_lr",
    "minimize",
}

AnyOptimizer: TypeAlias = Any  # an optimizer, or a wrapper around one. Fleet's wrappers share no class with it


@dataclass(eq=False)
class Group:
    params: list[Tensor]
    options: dict[str, Any] | None  # the optimizer's own dict, or None for a plain list of parameters

    def argument(self, params: Any) -> Any:
        """`params` in the form that the optimizer's methods expect for this group."""
        return params if self.options is None else {**self.options, "params": params}


def innermost(optimizer: AnyOptimizer) -> Optimizer:
    return chain(optimizer)[-1]


def chain(optimizer: AnyOptimizer) -> list[AnyOptimizer]:
    """The wrappers around an optimizer, outermost first, and the optimizer last."""
    own = vars(optimizer)
    inner = own.get("_inner_opt") or own.get("_optim") or own.get("inner_optimizer")
    return [optimizer, *chain(inner)] if inner is not None and inner is not optimizer else [optimizer]


def drives(candidate: object, optimizer: Optimizer) -> bool:
    """Whether `candidate` is the optimizer, or a wrapper around it."""
    return hasattr(candidate, "__dict__") and innermost(candidate) is optimizer


def has_stock_backward(optimizer: Optimizer) -> bool:
    """That method lists the gradients for `minimize`."""
    return type(optimizer).backward is Optimizer.backward and not is_foreign(optimizer, "backward")


def merges_groups(optimizer: AnyOptimizer) -> bool:
    """The wrapper of `amp_master_grad` passes all groups on as one list, which then has the optimizer's options."""
    return any(type(wrapper).__name__ == names.MASTER_GRADIENT_OPTIMIZER for wrapper in chain(optimizer))


def is_look_ahead(wrapper: AnyOptimizer) -> bool:
    """After the inner step, it moves the parameters that it finds a gradient on, and never reads that gradient."""
    return isinstance(wrapper, paddle.incubate.LookAhead)


def updates_by_itself(wrapper: AnyOptimizer) -> bool:
    """Whether it is a wrapper that never calls its optimizer's step, as the one of `dist.shard_optimizer`."""
    return isinstance(wrapper, Optimizer) and "_inner_opt" in vars(wrapper) and type(wrapper).step is Optimizer.step


def groups(optimizer: Optimizer, *, merged: bool) -> list[Group]:
    """The groups as the stock step sees them."""
    entries = optimizer._param_groups
    if not entries or not isinstance(entries[0], dict):
        return [Group(entries, None)]
    if merged:
        return [Group([param for entry in entries for param in entry["params"]], None)]
    return [Group(entry["params"], entry) for entry in entries]


def parameters(optimizer: AnyOptimizer) -> list[Tensor]:
    """All that a wrapper or optimizer clears. Under `--sharding stage1` that is more than this rank updates."""
    entries = optimizer._parameter_list
    return (
        [param for entry in entries for param in entry["params"]]
        if entries and isinstance(entries[0], dict)
        else entries
    )


def has_stock_plugin(optimizer: AnyOptimizer) -> bool:
    """Whether PaddleNLP's `npu_accelerate_plugin` has replaced `step`."""
    homes = (getattr(vars(link).get("step"), "__module__", "") for link in chain(optimizer))
    return any(home.endswith(names.NPU_PLUGIN) for home in homes)


def group_sizes(optimizer: Optimizer) -> list[int]:
    return [len(group.params) for group in groups(optimizer, merged=False)]


def option(optimizer: Optimizer, group: Group, name: str) -> Any:
    if group.options is None:
        return getattr(optimizer, "_" + name)
    return group.options[name] if name in group.options else optimizer._default_dict[name]


def scheduled_steps(optimizer: Optimizer) -> int:
    return max(0, int(getattr(optimizer._learning_rate, "last_epoch", 0)))


def decay_filter(optimizer: Optimizer) -> Callable[[str], bool] | None:
    return getattr(optimizer, "_apply_decay_param_fun", None)


def fixed_decay_names(decays: Callable[[str], bool]) -> list[str] | None:
    """The list that the trainer's own filter searches, or None for any other filter."""
    if not getattr(decays, "__qualname__", "").startswith(names.DECAY_FILTER):
        return None
    return inspect.getclosurevars(decays).nonlocals.get(names.DECAY_LIST)


def shipped_classes(optimizer: Optimizer) -> list[type]:
    """Those of its classes that come with Paddle or PaddleNLP, the nearest first."""
    return [kind for kind in type(optimizer).__mro__ if kind.__module__.startswith(_HOMES)]


def overridden(optimizer: Optimizer, kind: type) -> list[str]:
    """The methods of the update of `kind` that a subclass or the instance replaces."""
    own = {name for name in vars(optimizer) if name.startswith("_") and name != APPLY and is_foreign(optimizer, name)}
    order = type(optimizer).__mro__
    own.update(name for subclass in order[: order.index(kind)] for name in vars(subclass))
    methods = (name for name in own - _NO_PART_OF_THE_UPDATE if callable(getattr(kind, name, None)))
    return sorted(name for name in methods if not name.startswith("__"))


def has_stock_step(optimizer: Optimizer) -> bool:
    return "step" not in vars(optimizer) and type(optimizer).step.__module__.startswith("paddle.optimizer.")


def rate_ratio(optimizer: Optimizer) -> Callable[[Tensor], float] | None:
    return getattr(optimizer, "_lr_ratio", None)


def unreachable_reason(optimizer: AnyOptimizer) -> str | None:
    """Why the optimizer's update cannot be run one tensor at a time, if it cannot."""
    kind = type(optimizer)
    if not isinstance(optimizer, Optimizer):
        return f"{kind.__name__} is not a paddle.optimizer.Optimizer"
    if kind._append_optimize_op is Optimizer._append_optimize_op:
        return f"{kind.__name__} has no update of one tensor (_append_optimize_op)"
    for name in _REPLACED:
        if getattr(kind, name) is not getattr(Optimizer, name):
            return f"{kind.__name__} overrides {name}, which these flags replace"
    return None


def take_overflow(optimizer: Optimizer) -> Tensor | bool | None:
    """The flag that a loss scaler left for this step, or None if there is no scaler."""
    return optimizer._get_auxiliary_var("found_inf")


def report_overflow(optimizer: Optimizer, overflow: bool) -> None:
    optimizer._set_auxiliary_var("found_inf", overflow)


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Sets attributes of an instance for a while."""
    own = vars(owner)
    before = {name: own.get(name, _ABSENT) for name in values}
    own.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del own[name]
            else:
                own[name] = value


def current_block() -> Any:
    return paddle.base.framework.default_main_program().global_block()


def begin_operators(optimizer: Optimizer) -> None:
    """Puts this step's learning rate on the device."""
    optimizer.helper = optimizer.helper or LayerHelper(type(optimizer).__name__)
    optimizer._create_global_learning_rate()


def stand_in(weights: Tensor, param: Tensor) -> Tensor:
    """Dresses a flat run of weights as `param`, whose settings the operator then applies to the whole run."""
    weights = weights if Tensor.__dictoffset__ else opened(weights)
    weights.name = param.name
    weights.optimize_attr = getattr(param, "optimize_attr", None)
    weights.regularizer = getattr(param, "regularizer", None)
    return weights


def run_operator(optimizer: Optimizer, group: Group, param: Tensor, gradient: Tensor, ratio: float) -> None:
    """Regularizes and updates one tensor with the state that the optimizer's tables hold for its name."""
    # A user's `lr_ratio` may look at a shape, so it has already been asked about the real parameter.
    fixed = {"_lr_ratio": lambda _: ratio} if rate_ratio(optimizer) else {}
    with replaced(optimizer, **fixed):
        gradient = optimizer._create_regularization_of_grad(param, gradient, optimizer.regularization)
        optimizer._append_optimize_op(current_block(), group.argument((param, gradient)))


def stock_apply(optimizer: Optimizer, group: Group, number: int, pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Clips, regularizes and updates one group as Paddle does."""
    Optimizer._apply_optimize(optimizer, None, None, group.argument(pairs), number)


def finish_operators(optimizer: Optimizer, group: Group, pairs: list[tuple[Tensor, Any]]) -> None:
    optimizer._finish_update(current_block(), group.argument(pairs))


def penalty(regularizer: paddle.regularizer.WeightDecayRegularizer | None) -> tuple[float, float] | None:
    """A regularizer's L1 and L2 coefficients, or None if it is of the user's own making."""
    if regularizer is None:
        return 0.0, 0.0
    if type(regularizer) is paddle.regularizer.L1Decay:
        return number(regularizer._coeff), 0.0
    if type(regularizer) is paddle.regularizer.L2Decay:
        return 0.0, number(regularizer._coeff)
    return None
