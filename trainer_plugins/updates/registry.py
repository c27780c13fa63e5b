"""What is known about each optimizer. One that is not listed still works: its operator gets whole tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from trainer_plugins.compat.paddle import optimizers
from trainer_plugins.compat.paddle.optimizer_facts import OptimizerFacts
from trainer_plugins.foundation import dtypes
from trainer_plugins.planning.specs import SPARSE, SlotSpec
from trainer_plugins.updates.adam import AdamKernel, AdamWKernel
from trainer_plugins.updates.kernel import HostKernel
from trainer_plugins.updates.momentum import MomentumKernel, SgdKernel


@dataclass(frozen=True, kw_only=True)
class Rule:
    why_whole: str | None = None  # why it cannot run on a part of a tensor, or on several joined
    powers: dict[str, str] = field(default_factory=dict)  # small slot: the option that multiplies it at each step
    kernel: type[HostKernel] | None = None
    lacks: str | None = None  # the option for which it has no kernel, although it has one without

    @property
    def elementwise(self) -> bool:
        return self.why_whole is None

    def narrowed(self, gradient: str, slots: Sequence[SlotSpec]) -> "Rule":
        """The rule for parameters with this form of gradient and these slots."""
        if gradient == SPARSE:
            return Rule(why_whole="the gradient is sparse")
        if self.elementwise and any(not slot.width and slot.dtype in dtypes.HALF for slot in slots):
            return Rule(why_whole="it counts its steps in half precision")
        return self

    def why_no_kernel(self, name: str, dtype: str, slots: Sequence[SlotSpec], regularizer: object) -> str | None:
        """Why the host cannot update a parameter of this type, state and regularizer. `name` is the optimizer's."""
        if self.kernel is None:
            reason = self.why_whole or self.lacks
            return f"{name}: {reason}" if reason else name
        state = "float64" if dtype == "float64" else "float32"
        if dtype not in dtypes.FLOATS or any(slot.dtype != state for slot in slots):
            return f"{name} with {dtype} parameters and {slots[-1].dtype if slots else 'no'} state"
        return None if optimizers.penalty(regularizer) else f"the regularizer {type(regularizer).__name__}"

    def why_exact(self, name: str, dtype: str) -> str | None:
        """Why its state cannot be compact, if it has a kernel."""
        if self.kernel is None or not self.kernel.has_compact_form:
            return name
        return f"{name} with float64 parameters" if dtype == "float64" else None


_BETAS = {"beta1_pow_acc": "beta1", "beta2_pow_acc": "beta2"}

RULES = {
    "Adam": Rule(powers=_BETAS, kernel=AdamKernel),
    "AdamW": Rule(powers=_BETAS, kernel=AdamWKernel),
    "AdamWCustom": Rule(powers=_BETAS),
    "AdamW_16Bit": Rule(powers=_BETAS),
    "Adamax": Rule(powers={"beta1_pow_acc": "beta1"}),
    "SGD": Rule(kernel=SgdKernel),
    "Momentum": Rule(kernel=MomentumKernel),
    **dict.fromkeys(("Adagrad", "Adadelta", "RMSProp", "Rprop", "NAdam", "RAdam"), Rule()),
    **dict.fromkeys(("Lamb", "LarsMomentumOptimizer"), Rule(why_whole="it needs the norm of each tensor")),
    "AdamWMini": Rule(why_whole="it needs the mean of each tensor"),
    "ASGD": Rule(why_whole="it keeps a history of each tensor"),
}


def rule_for(facts: OptimizerFacts) -> Rule:
    """The rule of the nearest listed class, unless a subclass or the instance replaces a part of its update."""
    name = next((name for name in facts.overrides if name in RULES), None)
    if name is None:
        return Rule(why_whole="its update is not known to work element by element")
    if changed := facts.overrides[name]:
        return Rule(why_whole=f"it overrides {name}.{changed[0]}")
    rule = RULES[name]
    if rule.kernel and (option := rule.kernel.unsupported(facts)):
        return replace(rule, kernel=None, lacks=option)
    return rule
