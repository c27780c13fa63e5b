"""Sorts the parameters into lanes and decides where each lives and what updates it. Nothing is allocated."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from paddle.nn import Layer

from trainer_plugins import dtypes
from trainer_plugins.buckets import Layout
from trainer_plugins.compat import clips, devices, gradients, meshes, optimizers, tensors
from trainer_plugins.compat.optimizers import Optimizer
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.parallel import mesh_checks
from trainer_plugins.parallel.gathering import owners
from trainer_plugins.step.lane_plan import LanePlan, Traits, capacity_of, rule_of, uses_kernel
from trainer_plugins.step.members import Member, members_of, share_to_offload
from trainer_plugins.step.options import Options
from trainer_plugins.storage.gradients import DISTRIBUTED, SPARSE
from trainer_plugins.updates.settings import Settings

_MOST_BUCKETS = 200_000  # more take minutes to lay out, and seconds of Python at every step
_ONLY_AVERAGE = "Use sharding level 0 with no other flag."


class Plan:
    """`forms` holds the gradients, by parameter name, that turned out sparse or of an unexpected type."""

    def __init__(self, optimizer: Optimizer, options: Options, forms: Mapping[str, str]) -> None:
        if reason := optimizers.unreachable_reason(optimizer):
            raise ValueError(f"{reason}. Use another optimizer, or train without the flags of trainer_plugins.")
        self.optimizer, self.options = optimizer, options
        self.groups = optimizers.groups(optimizer, options.merged_groups)
        self._sizes = optimizers.group_sizes(optimizer)
        everyone = members_of(optimizer, self.groups)
        self.slots = {slot.key: slot for member in everyone for slot in member.slots}
        self._frozen = [member.param for member in everyone if member.param.stop_gradient]
        self._owners = owners(options.parallel.model) if options.parallel and options.parallel.level == 3 else {}
        self.distributed = DISTRIBUTED in forms.values() or any(member.param.is_dist() for member in everyone)
        # Such a model needs lanes only for more than averaging: see `mesh_step`.
        self.on_mesh = self.distributed and options.only_averages
        params = [member.param for member in everyone]
        self.splits = {axis: param.process_mesh for param in params for axis in meshes.split_axes(param)}
        _refuse_what_buckets_cannot_do(self, params, forms)
        self._offloaded = share_to_offload(everyone, options.offload.ratio) if options.offload else set()
        alike: dict[Traits, list[Member]] = defaultdict(list)
        for member in everyone:
            if not member.param.stop_gradient and not self.on_mesh:
                alike[self._traits(member, forms)].append(member)
        # Lanes that stay on the device come first, so that their kernels run while the host works on the others.
        self.lanes = [self._lane(traits, alike[traits]) for traits in sorted(alike, key=lambda t: t.offloaded)]
        self.member_ids = {id(member.param) for lane in self.lanes for member in lane.members}
        self.keys = {slot.key for lane in self.lanes for member in lane.members for slot in member.slots}

    def facts(self, model: Layer) -> list[str]:
        """What has to be equal on all ranks."""
        paths = {id(param): path for path, param in model.named_parameters()}
        facts = [f"{type(self.optimizer).__name__} at a rate of {self.optimizer.get_lr():g}"]
        facts += [str(clips.describe(optimizers.option(self.optimizer, group, "grad_clip"))) for group in self.groups]
        for lane in self.lanes:
            facts.append(f"{len(lane.layout.buckets)} buckets of {lane.layout.capacity} elements, with {lane.traits}")
            facts += [f"{paths.get(id(m.param))}{list(m.param.shape)} in group {m.group}" for m in lane.members]
        return facts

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
            if lane.traits.host_sum:
                elements = sum(block.size for block in lane.layout.blocks)
                shards = lane.layout.ranks if lane.traits.level >= 2 else 1
                total += elements // shards * dtypes.itemsize(lane.traits.host_sum)
        return total

    def frozen_to_shard(self) -> list[Tensor]:
        """Frozen vectors stay whole: they are small, and a forward pass may write them, as batch norm does."""
        parallel = self.options.parallel
        frozen = [param for param in parallel.model.parameters() if param.stop_gradient] if parallel else []
        return [param for param in frozen if self._level(param) == 3 and param.ndim > 1 and tensors.count(param)]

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
        param, offload = member.param, self.options.offload
        if (form := forms.get(param.name)) is None or form == DISTRIBUTED:
            form = gradients.expected_dtype(param)
        sum_dtype = "float32" if self.options.accumulates and form in dtypes.HALF else form
        return Traits(
            dtype=tensors.dtype_name(param.dtype),
            gradient=form,
            host_sum=sum_dtype if offload and offload.gradients and form != SPARSE else None,
            main_grad=gradients.has_main_grad(param),
            slots=tuple((slot.name, slot.dtype, slot.width) for slot in member.slots),
            offloaded=id(param) in self._offloaded,
            level=self._level(param),
            split_axes=meshes.split_axes(param),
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
        settings, rule = self._settings(members), rule_of(self.optimizer, traits)
        if traits.split_axes and not rule.elementwise:
            raise ValueError(
                f"{type(self.optimizer).__name__} cannot update a part of {members[0].param.name}, which is split "
                f"along {traits.split_axes[0]!r}: {rule.why_whole}. {_ONLY_AVERAGE}"
            )
        on_host = uses_kernel(self.options, traits, rule, settings)
        layout = self.layout_of(
            list(settings.params), capacity_of(self.options, traits, on_host, members), rule.elementwise, traits.level
        )
        return LanePlan(traits, members, settings, rule, on_host, layout)

    def _settings(self, members: list[Member]) -> Settings:
        return Settings(self.optimizer, self.groups, [m.param for m in members], [m.group for m in members])


def _refuse_what_buckets_cannot_do(plan: Plan, params: list[Tensor], forms: Mapping[str, str]) -> None:
    parallel, distributed = plan.options.parallel, [param for param in params if param.is_dist()]
    if parallel:
        mesh_checks.check_averaging(distributed, parallel)
    if not plan.on_mesh and (obstacle := mesh_checks.obstacle(distributed, parallel)):
        raise ValueError(f"The model cannot be offloaded, flattened or sharded: {obstacle}. {_ONLY_AVERAGE}")
    for name in (name for name, form in forms.items() if form == SPARSE and parallel):
        raise ValueError(f"{name} has sparse gradients, which buckets cannot hold. Pass sparse=False.")
