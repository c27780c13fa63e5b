"""Sorts the parameters into lanes and decides where each lives and what updates it. Nothing is allocated."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainer_plugins import dtypes
from trainer_plugins.buckets import Layout
from trainer_plugins.compat import clips, devices, gradients, optimizers, slots, tensors
from trainer_plugins.compat.optimizers import Group, Optimizer
from trainer_plugins.compat.slots import Slot
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.parallel.gathering import owners
from trainer_plugins.step.options import Options
from trainer_plugins.storage.gradients import DISTRIBUTED, SPARSE
from trainer_plugins.updates.rules import Rule, rule_for
from trainer_plugins.updates.settings import Settings

_MOST_BUCKETS = 200_000  # more take minutes to lay out, and seconds of Python at every step
PIPELINE_ELEMENTS = 1 << 20  # enough to outweigh the Python around a bucket, and few enough to stay in the cache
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
    level: int  # of sharding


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
        self._owners = owners(options.parallel.model) if options.parallel and options.parallel.level == 3 else {}
        # A model of distributed tensors has no lanes: see `mesh_step`.
        self.on_mesh = DISTRIBUTED in forms.values() or any(member.param.is_dist() for member in everyone)
        _refuse_what_buckets_cannot_do(self, forms)
        self._offloaded = _share_to_offload(everyone, options.offload.ratio) if options.offload else set()
        alike: dict[Traits, list[Member]] = defaultdict(list)
        for member in everyone:
            if not member.param.stop_gradient and not self.on_mesh:
                alike[self._traits(member, forms)].append(member)
        # Lanes that stay on the device come first, so that their kernels run while the host works on the others.
        self.lanes = [self._lane(traits, alike[traits]) for traits in sorted(alike, key=lambda t: t.offloaded)]
        self.member_ids = {id(member.param) for lane in self.lanes for member in lane.members}
        self.keys = {slot.key for lane in self.lanes for member in lane.members for slot in member.slots}

    def facts(self) -> list[str]:
        """What has to be equal on all ranks."""
        options = self.options
        lanes = [f"{len(lane.members)} tensors at level {lane.traits.level} with {lane.traits}" for lane in self.lanes]
        return [type(self.optimizer).__name__, f"buckets of {options.bucket_bytes} bytes", str(options.offload), *lanes]

    def offloads_gradients(self, traits: Traits) -> bool:
        return bool(self.options.offload and self.options.offload.gradients) and traits.gradient != SPARSE

    def sum_dtype(self, traits: Traits) -> str:
        """The type in which offloaded gradients add up."""
        return "float32" if self.options.accumulates and traits.gradient in dtypes.HALF else traits.gradient

    def directory_of(self, lane: LanePlan) -> str | None:
        return self.options.offload.directory if self.options.offload and lane.traits.offloaded else None

    def disk_bytes(self) -> int:
        return sum(lane.state_bytes for lane in self.lanes if self.directory_of(lane))

    def host_bytes(self) -> int:
        """Of state and gradients, without the few buckets on their way."""
        total = 0
        for lane in self.lanes:
            if (lane.traits.offloaded or devices.kind() == "cpu") and not self.directory_of(lane):
                total += lane.state_bytes
            if self.offloads_gradients(lane.traits):
                elements = sum(block.size for block in lane.layout.blocks)
                total += (
                    elements
                    // (lane.layout.ranks if lane.traits.level >= 2 else 1)
                    * dtypes.itemsize(self.sum_dtype(lane.traits))
                )
        return total

    def frozen_to_shard(self) -> list[Tensor]:
        parallel = self.options.parallel
        frozen = [param for param in parallel.model.parameters() if param.stop_gradient] if parallel else []
        return [param for param in frozen if self._level(param) == 3 and tensors.count(param)]

    def layout_of(self, params: list[Tensor], capacity: int, split: bool, level: int) -> Layout:
        sizes, parallel = [tensors.count(param) for param in params], self.options.parallel
        if sum(sizes) > capacity * _MOST_BUCKETS:
            raise ValueError(
                f"--optimizer_bucket_mb {self.options.bucket_bytes / 2**20:g} cuts this model into more than "
                f"{_MOST_BUCKETS:,} buckets. Use a larger one."
            )
        if parallel is None or not level:
            return Layout(sizes, capacity, split)
        layers = [self._owners[id(param)] for param in params] if level == 3 else []
        return Layout(sizes, capacity, split, parallel.ranks.rank, parallel.ranks.count, layers)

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
            offloaded=id(param) in self._offloaded,
            level=self._level(param),
        )

    def _level(self, param: Tensor) -> int:
        parallel = self.options.parallel
        if parallel is None or param.name in parallel.excluded:
            return 0
        # No layer would gather a parameter that is not the model's, such as one of the loss.
        return parallel.level if id(param) in self._owners else min(parallel.level, 2)

    def _lane(self, traits: Traits, members: list[Member]) -> LanePlan:
        if traits.level < 3:  # neighbours that the operator treats alike share its calls
            members = [members[index] for index in np.lexsort(self._settings(members).kinds().T[::-1])]
        else:
            members = sorted(members, key=lambda member: self._owners[id(member.param)])
        settings, rule = self._settings(members), self._rule(traits)
        on_host = self._uses_kernel(traits, rule, settings)
        layout = self.layout_of(
            list(settings.params), self._capacity(traits, on_host, members), rule.elementwise, traits.level
        )
        return LanePlan(traits, members, settings, rule, on_host, layout)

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

    def _capacity(self, traits: Traits, on_host: bool, members: list[Member]) -> int:
        """The elements of a bucket: no column of it, in fp32 or wider, is larger than the bucket size."""
        widths = [dtypes.itemsize(dtype) * width for _, dtype, width in traits.slots]
        cost: float = max(4, dtypes.itemsize(traits.dtype), *widths)
        if not on_host:
            staged = sum(widths) * traits.offloaded + 4 * self.offloads_gradients(traits)
            cost = max(cost, staged / _STAGED_BUCKETS)
        capacity = max(1, int(self.options.bucket_bytes / cost))
        if not (on_host and traits.offloaded and self.options.offload):
            return capacity
        if self.options.offload.directory:
            return min(capacity, PIPELINE_ELEMENTS)
        # Nothing hides the first download and the last upload, so each should be a small part of the whole.
        return min(capacity, max(PIPELINE_ELEMENTS, sum(tensors.count(member.param) for member in members) // 24))


def _share_to_offload(everyone: list[Member], ratio: float) -> set[int]:
    """Whole parameters, by `id`, whose state comes closest to `ratio` of the bytes: the largest that fit first."""
    members = [m for m in everyone if not m.param.stop_gradient and getattr(m.param, "is_offload_opt", True)]
    room, chosen = ratio * sum(member.state_bytes for member in members), set()
    for member in sorted(members, key=lambda member: -member.state_bytes) if ratio else ():
        if member.state_bytes <= room:
            room -= member.state_bytes
            chosen.add(id(member.param))
    return chosen


def _refuse_what_buckets_cannot_do(plan: Plan, forms: Mapping[str, str]) -> None:
    options, level = plan.options, plan.options.parallel.level if plan.options.parallel else 0
    if plan.on_mesh and (options.offload or options.flatten or level):
        raise ValueError(
            "The model has distributed tensors, which cannot be offloaded, flattened or sharded again. "
            "Use sharding level 0 with no other flag, or dense parameters."
        )
    for name in (name for name, form in forms.items() if form == SPARSE and options.parallel):
        raise ValueError(f"{name} has sparse gradients, which buckets cannot hold. Pass sparse=False.")
    for clip in (optimizers.option(plan.optimizer, group, "grad_clip") for group in plan.groups):
        if clips.describe(clip).kind == clips.CUSTOM and (level or options.takes_gradients):
            raise ValueError(
                f"{type(clip).__name__} has to see whole gradients on the device. Use one of paddle.nn's three clips, "
                "or sharding level 0 without --offload_gradients."
            )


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
    users: dict[int, Tensor] = {}
    for param in params:
        address = param.is_dense() and tensors.has_memory(param) and param.data_ptr()
        other = users.setdefault(address or id(param), param)
        if other is not param:
            raise ValueError(
                f"Parameters {other.name} and {param.name} share their memory, which these flags cannot keep. "
                "Tie them by using one parameter in both layers."
            )
