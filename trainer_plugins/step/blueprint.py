"""A plan, together with the live optimizer and parameters that it is for. Making one allocates nothing."""

from collections.abc import Mapping, Sequence

from paddle.nn import Layer

from trainer_plugins.compat.paddle import clips, meshes, optimizers, tensors
from trainer_plugins.compat.paddle.optimizer_facts import OptimizerFacts
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.gradients.gradients import DISTRIBUTED
from trainer_plugins.parallel import mesh_checks
from trainer_plugins.parallel.data_parallel import Parallel
from trainer_plugins.planning.placement import Placement
from trainer_plugins.planning.planner import LanePlan, plan
from trainer_plugins.planning.specs import SPARSE
from trainer_plugins.step.cache import Cache
from trainer_plugins.step.survey import Member, Survey, members_of
from trainer_plugins.updates.registry import rule_for
from trainer_plugins.updates.settings import Settings

_MOST_BUCKETS = 200_000  # more take minutes to lay out, and seconds of Python at every step
_ONLY_AVERAGE = "Use sharding level 0 with no other flag."


class Blueprint:
    """
    Args:
        forms: The gradients, by parameter name, that turned out sparse or of an unexpected type.
        viewed: The parameters, by name, of which other code has a view.
        cache: For a placement that yields.

    Raises:
        ValueError: The placement cannot work with this optimizer or these parameters.
    """

    def __init__(
        self,
        optimizer_facts: OptimizerFacts,
        placement: Placement,
        *,
        parallel: Parallel | None,
        model: Layer | None,
        forms: Mapping[str, str],
        viewed: frozenset[str],
        cache: Cache | None = None,
    ) -> None:
        if reason := optimizer_facts.why_unreachable:
            raise ValueError(f"{reason}. Use another optimizer, or train without the flags of trainer_plugins.")
        self.optimizer_facts, self.optimizer = optimizer_facts, optimizer_facts.optimizer
        self.placement, self.parallel, self.cache = placement, parallel, cache if placement.yielding else None
        self.model = model = parallel.model if parallel else model
        if placement.offloads_parameters and model is None:
            raise ValueError("--offload_parameters needs the model. Add the callback to a Trainer, or pass model=.")
        self.groups, self.rule = optimizer_facts.groups, rule_for(optimizer_facts)
        everyone = members_of(self.optimizer, self.groups)
        params = [member.param for member in everyone]
        self.slots = {slot.key: slot for member in everyone for slot in member.slots}
        self._frozen = [param for param in params if param.stop_gradient]
        self.distributed = DISTRIBUTED in forms.values() or any(param.is_dist() for param in params)
        # Such a model needs lanes only for more than averaging: see `mesh_step`.
        self.on_mesh = self.distributed and placement.only_averages
        self.splits = {axis: param.process_mesh for param in params for axis in meshes.split_axes(param)}
        self._refuse_what_buckets_cannot_hold(params, forms)

        self.members = [member for member in everyone if not (member.param.stop_gradient or self.on_mesh)]
        self.member_ids = {id(member.param) for member in self.members}
        self.keys = {slot.key for member in self.members for slot in member.slots}
        model = model if placement.level == 3 or placement.fetches_weights else None
        others = [p for p in model.parameters() if self._is_only_read(p) and tensors.count(p)] if model else []
        self._params = [*(member.param for member in self.members), *others]
        survey = Survey(model, parallel.excluded if parallel else frozenset(), viewed)
        trained = survey.trained(self.members, self.rule, self._settings(self.members), forms) if self.members else []
        self.plan = plan([*trained, *map(survey.frozen, others)], placement)
        for lane in (*self.plan.lanes, *self.plan.frozen):
            self._check(lane)

    def params_of(self, lane: LanePlan) -> list[Tensor]:
        return [self._params[number] for number in lane.numbers]

    def members_of(self, lane: LanePlan) -> list[Member]:
        return [self.members[number] for number in lane.numbers]

    def settings_of(self, lane: LanePlan) -> Settings:
        return self._settings(self.members_of(lane))

    def clips(self) -> list[clips.GradientClip | None]:
        """The clip that each group has now."""
        return [optimizers.option(self.optimizer, group, "grad_clip") for group in self.groups]

    def facts(self, model: Layer) -> list[str]:
        """What has to be equal on all ranks."""
        paths = {id(param): path for path, param in model.named_parameters()}
        facts = [f"{self.optimizer_facts.name} at a rate of {self.optimizer.get_lr():g}"]
        facts += [str(clips.describe(clip)) for clip in self.clips()]
        for lane in self.plan.lanes:
            facts.append(f"{lane.layout.bucket_count} buckets of {lane.layout.capacity} elements, with {lane.traits}")
            members = self.members_of(lane)
            facts += [f"{paths.get(id(m.param))}{list(m.param.shape)} in group {m.group}" for m in members]
        return facts

    def is_outdated(self) -> bool:
        """Whether a parameter has since been unfrozen or added."""
        thawed = not all(param.stop_gradient for param in self._frozen)
        return thawed or optimizers.group_sizes(self.optimizer) != self.optimizer_facts.group_sizes

    def _is_only_read(self, param: Tensor) -> bool:
        return param.stop_gradient or (self.placement.level < 3 and id(param) not in self.member_ids)

    def _settings(self, members: Sequence[Member]) -> Settings:
        return Settings(self.optimizer, self.groups, [m.param for m in members], [m.group for m in members])

    def _refuse_what_buckets_cannot_hold(self, params: list[Tensor], forms: Mapping[str, str]) -> None:
        distributed = [param for param in params if param.is_dist()]
        if distributed and self.placement.offloads_parameters:
            raise ValueError(
                f"--offload_parameters cannot stream {distributed[0].name}, a distributed tensor. Remove it."
            )
        if self.parallel:
            mesh_checks.check_averaging(distributed, self.parallel)
        if not self.on_mesh and (obstacle := mesh_checks.obstacle(distributed, self.parallel)):
            raise ValueError(f"The model cannot be offloaded, flattened or sharded: {obstacle}. {_ONLY_AVERAGE}")
        if self.parallel and (sparse := [name for name, form in forms.items() if form == SPARSE]):
            raise ValueError(f"{sparse[0]} has sparse gradients, which buckets cannot hold. Pass sparse=False.")

    def _check(self, lane: LanePlan) -> None:
        if lane.traits.split_axes and lane.traits.why_whole:
            raise ValueError(
                f"{self.optimizer_facts.name} cannot update a part of {lane.specs[0].name}, which is split "
                f"along {lane.traits.split_axes[0]!r}: {lane.traits.why_whole}. {_ONLY_AVERAGE}"
            )
        if lane.layout.size > lane.layout.capacity * _MOST_BUCKETS:
            raise ValueError(
                f"--optimizer_bucket_mb {self.placement.bucket_bytes / 2**20:g} cuts this model into more than "
                f"{_MOST_BUCKETS:,} buckets. Use a larger one."
            )
