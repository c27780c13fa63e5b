"""An optimizer's wrappers, groups and options as they are now, and a call of its own operator.

What set-up decides from is in `optimizer_facts.py`.
"""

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

RATE, REGULARIZER, NEEDS_CLIP = "optimize_attr", "regularizer", "need_clip"  # attributes of a parameter
APPLY = "_apply_optimize"  # every wrapper and every `step` hands its gradients to this method
CREATE_STATE = "_create_accumulators"
_ABSENT = object()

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


def is_look_ahead(wrapper: AnyOptimizer) -> bool:
    """After the inner step, `LookAhead` moves each parameter that has a gradient. It never reads the gradient."""
    return isinstance(wrapper, paddle.incubate.LookAhead)


def updates_by_itself(wrapper: AnyOptimizer) -> bool:
    """Whether it is a wrapper that never calls its optimizer's step, as the one of `dist.shard_optimizer`."""
    return isinstance(wrapper, Optimizer) and "_inner_opt" in vars(wrapper) and type(wrapper).step is Optimizer.step


def groups(optimizer: Optimizer) -> list[Group]:
    entries = optimizer._param_groups
    if not entries or not isinstance(entries[0], dict):
        return [Group(entries, None)]
    return [Group(entry["params"], entry) for entry in entries]


def parameters(optimizer: AnyOptimizer) -> list[Tensor]:
    """Those whose gradients its `clear_grad` clears. Under `--sharding stage1` that is more than this rank updates."""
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
    return [len(group.params) for group in groups(optimizer)]


def option(optimizer: Optimizer, group: Group, name: str) -> Any:
    """A group's value of an argument of the optimizer's constructor, such as "beta1" or "grad_clip"."""
    if group.options is None:
        return getattr(optimizer, "_" + name)
    return group.options[name] if name in group.options else optimizer._default_dict[name]


def scheduled_steps(optimizer: Optimizer) -> int:
    return max(0, int(getattr(optimizer._learning_rate, "last_epoch", 0)))


def decay_filter(optimizer: Optimizer) -> Callable[[str], bool] | None:
    return getattr(optimizer, "_apply_decay_param_fun", None)


def fixed_decay_names(decays: Callable[[str], bool]) -> list[str] | None:
    """The names of the parameters that decay, if `decays` is the filter that the trainer builds, or else None."""
    if not getattr(decays, "__qualname__", "").startswith(names.DECAY_FILTER):
        return None
    return inspect.getclosurevars(decays).nonlocals.get(names.DECAY_LIST)


def rate_ratio(optimizer: Optimizer) -> Callable[[Tensor], float] | None:
    return getattr(optimizer, "_lr_ratio", None)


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
    """Gives a flat run of weights the name, rate and regularizer of `param`, by which an operator finds its options."""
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
