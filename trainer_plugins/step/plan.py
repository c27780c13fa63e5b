"""Sorts the parameters into lanes and decides where each lives and what updates it. Nothing is allocated."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainer_plugins import dtypes
from trainer_plugins.buckets import Layout
from trainer_plugins.compat import devices, gradients, optimizers, slots, tensors
from trainer_plugins.compat.optimizers import Group, Optimizer
from trainer_plugins.compat.slots import Slot
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.step.options import Options
from trainer_plugins.storage.gradients import SPARSE
from trainer_plugins.updates.rules import Rule, rule_for
from trainer_plugins.updates.settings import Settings

_MOST_BUCKETS = 200_000  # more take minutes to lay out, and seconds of Python at every step
_STAGED_BUCKETS = 1.25  # the state of one bucket, of which three are on the device with the operator's temporaries


class Member(NamedTuple):
    param: Tensor
    group: int
    slots: list[Slot]

    @property
    def state_bytes(self) -> int:
        return tensors.count(self.param) * sum(slot.width * dtypes.itemsize(slot.dtype) for slot in self.slots)


class Traits(NamedTuple):
    """What the parameters of one lane have in common."""

    dtype: str
    gradient: str  # a type, or SPARSE
    main_grad: bool
    slots: tuple[tuple[str, str, int], ...]
    offloaded: bool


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


class Plan:
    """`forms` holds the gradients, by parameter name, that turned out sparse or of an unexpected type."""

    def __init__(self, optimizer: Optimizer, options: Options, forms: Mapping[str, str]) -> None:
        if reason := optimizers.unreachable_reason(optimizer):
            raise ValueError(f"{reason}. Use another optimizer, or train without the flags of trainer_plugins.")
        self.optimizer, self.options = optimizer, options
        self.groups = optimizers.groups(optimizer, options.merged_groups)
        self._sizes = optimizers.group_sizes(optimizer)
        everyone = _members(optimizer, self.groups)
        self.slots = {slot.key: slot for member in everyone for slot in member.slots}
        self._frozen = [member.param for member in everyone if member.param.stop_gradient]
        alike: dict[Traits, list[Member]] = defaultdict(list)
        for member in everyone:
            if not member.param.stop_gradient:
                alike[self._traits(member, forms)].append(member)
        # Lanes that stay on the device come first, so that their kernels run while the host works on the others.
        self.lanes = [self._lane(traits, alike[traits]) for traits in sorted(alike, key=lambda t: t.offloaded)]
        self.member_ids = {id(member.param) for lane in self.lanes for member in lane.members}

    def is_outdated(self) -> bool:
        """Whether a parameter has since been unfrozen or added."""
        thawed = not all(param.stop_gradient for param in self._frozen)
        return thawed or optimizers.group_sizes(self.optimizer) != self._sizes

    def _traits(self, member: Member, forms: Mapping[str, str]) -> Traits:
        param = member.param
        return Traits(
            dtype=tensors.dtype_name(param.dtype),
            gradient=forms.get(param.name, gradients.expected_dtype(param)),
            main_grad=gradients.has_main_grad(param),
            slots=tuple((slot.name, slot.dtype, slot.width) for slot in member.slots),
            offloaded=self.options.offload is not None and bool(getattr(param, "is_offload_opt", True)),
        )

    def _lane(self, traits: Traits, members: list[Member]) -> LanePlan:
        # Neighbours that the operator treats alike share its calls.
        members = [members[index] for index in np.lexsort(self._settings(members).kinds().T[::-1])]
        settings, rule = self._settings(members), self._rule(traits)
        on_host = self._uses_kernel(traits, rule, settings)
        sizes = [tensors.count(member.param) for member in members]
        capacity = self._capacity(traits, on_host)
        if sum(sizes) > capacity * _MOST_BUCKETS:
            raise ValueError(
                f"--optimizer_bucket_mb {self.options.bucket_bytes / 2**20:g} cuts this model into more than "
                f"{_MOST_BUCKETS:,} buckets. Use a larger one."
            )
        return LanePlan(traits, members, settings, rule, on_host, Layout(sizes, capacity, split=rule.elementwise))

    def _settings(self, members: list[Member]) -> Settings:
        return Settings(self.optimizer, self.groups, [m.param for m in members], [m.group for m in members])

    def _rule(self, traits: Traits) -> Rule:
        rule = rule_for(self.optimizer)
        if traits.gradient == SPARSE:
            return Rule(why_whole="the gradient is sparse")
        if rule.elementwise and any(not width and dtype in dtypes.HALF for _, dtype, width in traits.slots):
            return Rule(why_whole="it counts its steps in half precision")
        return rule

    def _uses_kernel(self, traits: Traits, rule: Rule, settings: Settings) -> bool:
        wanted = self.options.offload.update if self.options.offload else "auto"
        if wanted == "device" or not (traits.offloaded or devices.kind() == "cpu") or traits.gradient == SPARSE:
            return False
        missing = self._without_kernel(traits, rule, settings)
        if missing and wanted == "host":
            raise ValueError(
                f"--offload_update host has no kernel for {missing}. "
                "Use --offload_update device, which works with every optimizer."
            )
        return not missing

    def _without_kernel(self, traits: Traits, rule: Rule, settings: Settings) -> str | None:
        name = type(self.optimizer).__name__
        if rule.kernel is None:
            return name if rule.elementwise else f"{name}: {rule.why_whole}"
        state = "float64" if traits.dtype == "float64" else "float32"
        if traits.dtype not in dtypes.FLOATS or any(dtype != state for _, dtype, _ in traits.slots):
            return f"{name} with {traits.dtype} parameters and {traits.slots[-1][1]} state"
        custom = [r for r in settings.regularizers()[0] if optimizers.penalty(r) is None]
        return f"the regularizer {type(custom[0]).__name__}" if custom else None

    def _capacity(self, traits: Traits, on_host: bool) -> int:
        """The elements of a bucket: no column of it, in fp32 or wider, is larger than the bucket size."""
        widths = [dtypes.itemsize(dtype) * width for _, dtype, width in traits.slots]
        cost: float = max(4, dtypes.itemsize(traits.dtype), *widths)
        if traits.offloaded and not on_host:
            cost = max(cost, sum(widths) / _STAGED_BUCKETS)
        return max(1, int(self.options.bucket_bytes / cost))


def _members(optimizer: Optimizer, groups: list[Group]) -> list[Member]:
    members: dict[int, Member] = {}
    for number, group in enumerate(groups):
        for param in group.params:
            if id(param) in members:
                raise ValueError(
                    f"The optimizer lists parameter {param.name} twice, so Paddle would update it twice a step. "
                    "List a tied parameter once."
                )
            if tensors.count(param):
                members[id(param)] = Member(param, number, slots.declared(optimizer, group, param))
    _refuse_shared_memory([member.param for member in members.values()])
    return list(members.values())


def _refuse_shared_memory(params: list[Tensor]) -> None:
    owners: dict[int, Tensor] = {}
    for param in params:
        other = owners.setdefault(param.data_ptr() or id(param), param)
        if other is not param:
            raise ValueError(
                f"Parameters {other.name} and {param.name} share their memory, which these flags cannot keep. "
                "Tie them by using one parameter in both layers."
            )
