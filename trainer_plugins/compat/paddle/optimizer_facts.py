"""All that set-up needs to know about an optimizer and its wrappers, read in one place.

Refusals, the plan, the choice of an update and the patches all decide from one `OptimizerFacts`, and so from one moment
of the optimizer. Options that may change at any step, such as the rate or the clip, are not here: the step reads those
itself (`updates/settings.py`).
"""

from dataclasses import dataclass, field, replace

from paddle.optimizer import Momentum, Optimizer

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import optimizers
from trainer_plugins.compat.paddle.optimizers import APPLY, AnyOptimizer, Group
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import is_foreign

_REPLACED = (APPLY, "_create_optimization_pass", "append_regularization_ops")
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


@dataclass(eq=False, frozen=True, kw_only=True)
class OptimizerFacts:
    optimizer: Optimizer
    name: str  # of its class
    chain: list[AnyOptimizer]  # its wrappers, outermost first, and itself last
    look_aheads: list[AnyOptimizer]  # the wrappers that are a `LookAhead`
    is_bypassed: bool  # whether a wrapper updates by itself, and never calls the optimizer's step
    why_unreachable: str | None  # why its update cannot be run one tensor at a time. Then the rest is left empty

    params: list[Tensor] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)  # as the stock step sees them through the wrappers
    group_sizes: list[int] = field(default_factory=list)  # of the optimizer's own groups
    # Its classes that come with Paddle or PaddleNLP, the nearest first, each with the methods of its update that a
    # subclass or the instance replaces. For example {"AdamW": ["_append_optimize_op"], "Optimizer": [...]}.
    overrides: dict[str, list[str]] = field(default_factory=dict)
    rescales_gradients: bool = False  # whether any group has Momentum's `rescale_grad`
    has_stock_step: bool = False
    has_stock_backward: bool = False  # that method lists the gradients for `minimize`


def read(outer: AnyOptimizer) -> OptimizerFacts:
    """`outer` is what the training loop calls: the optimizer, or a wrapper around it."""
    chain = optimizers.chain(outer)
    optimizer, kind = chain[-1], type(chain[-1])
    facts = OptimizerFacts(
        optimizer=optimizer,
        name=kind.__name__,
        chain=chain,
        look_aheads=list(filter(optimizers.is_look_ahead, chain)),
        is_bypassed=any(map(optimizers.updates_by_itself, chain)),
        why_unreachable=_why_unreachable(kind),
    )
    if facts.why_unreachable:
        return facts
    groups = optimizers.groups(optimizer)
    # The wrapper of `amp_master_grad` passes all groups on as one list, which then has the optimizer's options.
    is_merged = any(type(wrapper).__name__ == names.MASTER_GRADIENT_OPTIMIZER for wrapper in chain)
    shipped = [base for base in kind.__mro__ if base.__module__.startswith(_HOMES)]
    return replace(
        facts,
        params=list(optimizers.parameters(optimizer) or ()),
        groups=[Group([param for group in groups for param in group.params], None)] if is_merged else groups,
        group_sizes=optimizers.group_sizes(optimizer),
        overrides={base.__name__: _overridden(optimizer, base) for base in shipped},
        rescales_gradients=any(_rescale_factor(optimizer, group) != 1 for group in groups),
        has_stock_step="step" not in vars(optimizer) and kind.step.__module__.startswith("paddle.optimizer."),
        has_stock_backward=kind.backward is Optimizer.backward and not is_foreign(optimizer, "backward"),
    )


def _why_unreachable(kind: type[Optimizer]) -> str | None:
    if not issubclass(kind, Optimizer):
        return f"{kind.__name__} is not a paddle.optimizer.Optimizer"
    if kind._append_optimize_op is Optimizer._append_optimize_op:
        return f"{kind.__name__} has no update of one tensor (_append_optimize_op)"
    for name in _REPLACED:
        if getattr(kind, name) is not getattr(Optimizer, name):
            return f"{kind.__name__} overrides {name}, which these flags replace"
    return None


def _overridden(optimizer: Optimizer, base: type) -> list[str]:
    own = {name for name in vars(optimizer) if name.startswith("_") and name != APPLY and is_foreign(optimizer, name)}
    order = type(optimizer).__mro__
    own.update(name for subclass in order[: order.index(base)] for name in vars(subclass))
    methods = (name for name in own - _NO_PART_OF_THE_UPDATE if callable(getattr(base, name, None)))
    return sorted(name for name in methods if not name.startswith("__"))


def _rescale_factor(optimizer: Optimizer, group: Group) -> float:
    is_momentum = isinstance(optimizer, Momentum)
    return optimizers.option(optimizer, group, "rescale_grad") if is_momentum else 1
