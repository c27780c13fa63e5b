"""How one lane is updated, and how large its buckets are."""

from dataclasses import dataclass
from typing import NamedTuple

from trainer_plugins import dtypes
from trainer_plugins.buckets import Layout
from trainer_plugins.compat import devices, optimizers, tensors
from trainer_plugins.compat.optimizers import Optimizer
from trainer_plugins.pipeline import PIPELINE_BUCKETS, PIPELINE_ELEMENTS
from trainer_plugins.step.members import Member
from trainer_plugins.step.options import Options
from trainer_plugins.storage.gradients import SPARSE
from trainer_plugins.updates.rules import Rule, rule_for
from trainer_plugins.updates.settings import Settings

_STAGED_BUCKETS = 1.25  # the state of one bucket, of which three are on the device with the operator's temporaries


class Traits(NamedTuple):
    """What the parameters of one lane have in common."""

    dtype: str
    gradient: str  # a type, or SPARSE
    host_sum: str | None  # the type in which gradients add up on the host, if they are offloaded
    main_grad: bool
    slots: tuple[tuple[str, str, int], ...]
    offloaded: bool
    level: int  # of sharding
    split_axes: tuple[str, ...]


@dataclass(eq=False)
class LanePlan:
    traits: Traits
    members: list[Member]
    settings: Settings
    rule: Rule
    on_host: bool  # whether a host kernel updates it
    layout: Layout

    @property
    def state_bytes(self) -> int:
        return sum(member.state_bytes for member in self.members) // self.layout.ranks


def rule_of(optimizer: Optimizer, traits: Traits) -> Rule:
    rule = rule_for(optimizer)
    if traits.gradient == SPARSE:
        return Rule(why_whole="the gradient is sparse")
    if rule.elementwise and any(not width and dtype in dtypes.HALF for _, dtype, width in traits.slots):
        return Rule(why_whole="it counts its steps in half precision")
    return rule


def uses_kernel(options: Options, traits: Traits, rule: Rule, settings: Settings) -> bool:
    wanted = options.offload.update if options.offload else "auto"
    if wanted == "device" or not (traits.offloaded or devices.kind() == "cpu") or traits.gradient == SPARSE:
        return False
    missing = _without_kernel(traits, rule, settings)
    if missing and wanted == "host":
        raise ValueError(
            f"--offload_update host has no kernel for {missing}. "
            "Use --offload_update device, which works with every optimizer."
        )
    return not missing


def _without_kernel(traits: Traits, rule: Rule, settings: Settings) -> str | None:
    name = type(settings.optimizer).__name__
    if rule.kernel is None:
        return name if rule.elementwise else f"{name}: {rule.why_whole}"
    state = "float64" if traits.dtype == "float64" else "float32"
    if traits.dtype not in dtypes.FLOATS or any(dtype != state for _, dtype, _ in traits.slots):
        return f"{name} with {traits.dtype} parameters and {traits.slots[-1][1]} state"
    custom = [r for r in settings.regularizers()[0] if optimizers.penalty(r) is None]
    return f"the regularizer {type(custom[0]).__name__}" if custom else None


def capacity_of(options: Options, traits: Traits, on_host: bool, members: list[Member]) -> int:
    """The elements of a bucket: no column of it, in fp32 or wider, is larger than the bucket size."""
    widths = [dtypes.itemsize(dtype) * width for _, dtype, width in traits.slots]
    cost: float = max(4, dtypes.itemsize(traits.dtype), *widths)
    if not on_host:
        cost = max(cost, (sum(widths) * traits.offloaded + 4 * bool(traits.host_sum)) / _STAGED_BUCKETS)
    capacity = max(1, int(options.bucket_bytes / cost))
    if not (on_host and traits.offloaded and options.offload):
        return capacity
    if options.offload.directory:
        return min(capacity, PIPELINE_ELEMENTS)
    elements = sum(tensors.count(member.param) for member in members)
    return min(capacity, max(PIPELINE_ELEMENTS, elements // PIPELINE_BUCKETS))
