"""What is known about each optimizer. One that is not listed still works: its operator gets whole tensors."""

from dataclasses import dataclass, field, replace

from trainer_plugins.compat.optimizers import APPLY, Optimizer
from trainer_plugins.patches import foreign_names


@dataclass(frozen=True)
class Rule:
    elementwise: bool = False  # whether it may run on a part of a tensor, or on several joined
    powers: dict[str, str] = field(default_factory=dict)  # small slot: the option that multiplies it at each step
    kernel: str | None = None  # its entry in `host.KERNELS`
    why_whole: str = "its update is not known to work element by element"


_ELEMENTWISE = Rule(elementwise=True)
_ADAM_LIKE = Rule(elementwise=True, powers={"beta1_pow_acc": "beta1", "beta2_pow_acc": "beta2"})

RULES = {
    "Adam": replace(_ADAM_LIKE, kernel="adam"),
    "AdamW": replace(_ADAM_LIKE, kernel="adamw"),
    "AdamWCustom": _ADAM_LIKE,
    "AdamW_16Bit": _ADAM_LIKE,
    "Adamax": Rule(elementwise=True, powers={"beta1_pow_acc": "beta1"}),
    **dict.fromkeys(("SGD", "Momentum", "Adagrad", "Adadelta", "RMSProp", "Rprop", "NAdam", "RAdam"), _ELEMENTWISE),
    **dict.fromkeys(("Lamb", "LarsMomentumOptimizer"), Rule(why_whole="it needs the norm of each tensor")),
    "AdamWMini": Rule(why_whole="it needs the mean of each tensor"),
    "ASGD": Rule(why_whole="it keeps a history of each tensor"),
}
_HOMES = ("paddle.optimizer.", "paddle.incubate.optimizer.", "paddlenlp.utils.")
_HARMLESS = {"state_dict", "set_state_dict", "load_state_dict", "clear_grad", "zero_grad", "set_lr", "minimize"}


def rule_for(optimizer: Optimizer) -> Rule:
    """The rule of the nearest listed class, unless a subclass or the instance replaces a part of its update."""
    own = {name for name in foreign_names(optimizer) if name.startswith("_") and name != APPLY}
    for kind in type(optimizer).__mro__:
        if kind.__name__ in RULES and kind.__module__.startswith(_HOMES):
            changed = sorted(name for name in own - _HARMLESS if callable(getattr(kind, name, None)))
            changed = [name for name in changed if not name.startswith("__")]
            return Rule(why_whole=f"it overrides {kind.__name__}.{changed[0]}") if changed else RULES[kind.__name__]
        own |= set(vars(kind))
    return Rule()
