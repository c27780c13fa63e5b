"""Builds what a blueprint describes. This is the one place that chooses among the kinds of weights and gradients."""

from collections.abc import Callable, Sequence
from functools import partial

from trainer_plugins.compat import collectives, grads, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.gradients.flat_gradients import FlatGradients
from trainer_plugins.gradients.gradients import Expected, Gradients
from trainer_plugins.gradients.host_sums import HostSums
from trainer_plugins.gradients.separate_gradients import SeparateGradients
from trainer_plugins.gradients.sums import DeviceSums, Sums
from trainer_plugins.gradients.taken_gradients import TakenGradients
from trainer_plugins.memory.disk import DiskStore
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.optimizer_state import State
from trainer_plugins.memory.stores import MemoryStore, Store
from trainer_plugins.parallel.exchange import Edited, Exchange, RankExchange
from trainer_plugins.parallel.fingerprints import Copies
from trainer_plugins.parallel.schedule import schedule_of
from trainer_plugins.parallel.sharded_gradients import ShardedGradients
from trainer_plugins.parallel.sharded_values import ShardedValues
from trainer_plugins.parallel.weight_shards import WeightShards
from trainer_plugins.parallel.whole_operator import WholeOperator
from trainer_plugins.passes.residency import Residency
from trainer_plugins.planning.planner import LanePlan, Tier
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.updates.device import DeviceUpdate
from trainer_plugins.updates.host import HostUpdate
from trainer_plugins.updates.lane import Lane, Update
from trainer_plugins.updates.operator import Operator
from trainer_plugins.updates.registry import rule_for
from trainer_plugins.weights.fetched_weights import FetchedWeights
from trainer_plugins.weights.flat_weights import FlatWeights
from trainer_plugins.weights.separate_weights import SeparateWeights
from trainer_plugins.weights.watched_weights import WatchedWeights
from trainer_plugins.weights.weights import Weights


class Assembly:
    """The lanes and all that serves them. If building fails, say for lack of memory, the model is left plain."""

    def __init__(self, blueprint: Blueprint, link: Link) -> None:
        self._blueprint, self._link = blueprint, link
        parallel, plan = blueprint.parallel, blueprint.plan
        self._schedule = schedule_of(parallel.ranks) if parallel else None
        self._weights: dict[LanePlan, Weights] = {}
        self._fetched: list[FetchedWeights] = []
        self._gradients: list[Gradients] = []
        self._watched: list[WatchedWeights] = []
        self.residency: Residency | None = None
        self.edited_weights: list[Edited] = []
        self.sharded_gradients: list[Edited] = []
        splits = {axis: collectives.along(mesh, axis) for axis, mesh in blueprint.splits.items()}
        try:
            for planned in (*plan.lanes, *plan.frozen):
                self._weights[planned] = self._weights_of(planned)
            if parallel and self._schedule and self._fetched:
                self.residency = Residency()
                for block in (block for weights in self._fetched for block in weights.blocks):
                    block.store()
                    self.residency.add(block, hears_gradients=True)
                self.residency.fetcher.peers = self._schedule
                self.residency.include(parallel.model)
            self.lanes = [self._lane(planned) for planned in plan.lanes]
            self.updates = [self._update(*pair) for pair in zip(plan.lanes, self.lanes, strict=True)]
        except BaseException:
            self.release()
            raise
        self.exchange = (
            RankExchange(self.lanes, self._schedule, parallel, link, splits, sharded=plan.placement.level > 0)
            if self._schedule and parallel
            else Exchange(splits)
        )
        if self._schedule:
            self._schedule.guard_collectives(on=True)

    def state_shards(self) -> dict[tuple[Lane, str], ShardedValues]:
        """By lane and slot."""
        return {
            (lane, name): ShardedValues(column, lane.layout, _keys(lane, name), self._link, self._schedule)
            for lane in self.lanes
            if self._schedule and lane.layout.ranks > 1
            for name, column in lane.state.store.columns.items()
        }

    def copies(self, changed: set[int], read: Callable[[int], Tensor | None], names: Sequence[str]) -> Copies:
        def on_host(index: int) -> Tensor | None:
            return None if (found := read(index)) is None else self._link.to_host(tensors.contiguous(found))

        assert self._schedule
        return Copies(changed, on_host, names, self._schedule)

    def release(self) -> None:
        """Leaves a plain model behind. Gradients go first, which makes room for whole weights."""
        while self._gradients:
            self._gradients.pop().release()
        while self._watched:
            self._watched.pop().release()
        if self._schedule and not self._blueprint.placement.level:  # sharded state outlasts training
            self._schedule.guard_collectives(on=False)
        if self.residency:
            self.residency.settle()
            for block in (block for weights in self._fetched for block in weights.blocks):
                if block in self.residency.everything:
                    block.leave()
                    self.residency.remove(block)
                    for param in block.params:
                        tensors.replace_memory(param, tensors.flat(param).clone())
            self.residency.release()
            self.residency = None
        while self._weights:
            self._weights.popitem()[1].release()

    def _weights_of(self, plan: LanePlan) -> Weights:
        params, layout, link = self._blueprint.params_of(plan), plan.layout, self._link
        names = [spec.name for spec in plan.specs]
        if self._schedule and plan.traits.level == 3:
            shards = WeightShards(names, plan.traits.dtype, layout, link, self._schedule)
            self.edited_weights.append(shards.values)
            self._fetched.append(FetchedWeights(params, layout, shards, link))
            return self._fetched[-1]
        weights = FlatWeights(params, layout, link) if plan.flat else SeparateWeights(params, link)
        if layout.ranks > 1:
            self._watched.append(WatchedWeights(params))
            self.edited_weights.append(self.copies(self._watched[-1].changed, params.__getitem__, names))
        return weights

    def _lane(self, plan: LanePlan) -> Lane:
        blueprint, traits = self._blueprint, plan.traits
        self._gradients.append(self._gradients_of(plan))
        rule = rule_for(blueprint.optimizer).narrowed(str(traits.gradient), traits.slots)
        slots = [member.slots for member in blueprint.members_of(plan)]
        return Lane(
            traits=traits,
            layout=plan.layout,
            rule=rule,
            settings=blueprint.settings_of(plan),
            state=State(plan.layout, slots, list(rule.powers), self._store_of(plan), self._link),
            weights=self._weights[plan],
            gradients=self._gradients[-1],
        )

    def _store_of(self, plan: LanePlan) -> Store:
        large, directory = [slot for slot in plan.traits.slots if slot.width], self._blueprint.placement.directory
        if large and directory and plan.traits.state_tier is Tier.DISK:
            copied = Copied.NEVER if plan.host_update else Copied.EACH_BUCKET
            return DiskStore(plan.layout, large, self._link, directory, copied)
        copied = Copied.NEVER if plan.host_update else Copied.EACH_STEP
        return MemoryStore(plan.layout, large, self._link, copied if plan.traits.offloaded else None)

    def _gradients_of(self, plan: LanePlan) -> Gradients:
        blueprint, traits, layout, link = self._blueprint, plan.traits, plan.layout, self._link
        parallel, takes = blueprint.parallel, blueprint.placement.takes_gradients
        expected = Expected(
            params=blueprint.params_of(plan),
            form=str(traits.gradient),
            main=traits.main_grad,
            axis=parallel.axis if parallel else None,
        )
        wrapped = takes and parallel is not None and parallel.wrapped
        if parallel and self._schedule and traits.level >= 2:
            done = self.residency.gradients_done if self.residency and traits.level == 3 else None
            sums = self._sums_of(plan, whole=False)
            gradients = ShardedGradients(
                expected, layout, sums, link, self._schedule, parallel.syncing, wrapped=wrapped, on_complete=done
            )
            self.sharded_gradients.append(gradients)
            return gradients
        if not (plan.flat or traits.host_sum):
            return SeparateGradients(expected, link)
        # The backward pass cannot add into a flat view a gradient that is distributed, or that `master_grad` widens
        # afterwards. Flat views meet those with a new layout, which would lose what other lanes have taken by then.
        if takes or blueprint.distributed or expected.form != grads.expected_dtype(expected.params[0]):
            return TakenGradients(expected, layout, self._sums_of(plan, whole=True), link, wrapped=wrapped)
        return FlatGradients(expected, layout, link)

    def _sums_of(self, plan: LanePlan, *, whole: bool) -> Sums:
        if plan.traits.host_sum:
            is_final = not (whole and self._schedule)  # otherwise the ranks have yet to average them
            return HostSums(plan.layout, plan.traits.host_sum, self._link, whole=whole, measures=is_final)
        return DeviceSums(plan.layout, str(plan.traits.gradient), self._link, whole=whole)

    def _update(self, plan: LanePlan, lane: Lane) -> Update:
        if plan.host_update and lane.rule.kernel:
            return HostUpdate(lane, lane.rule.kernel, self._link)
        if self._schedule and plan.layout.ranks > 1 and not lane.rule.elementwise:
            return DeviceUpdate(lane, self._link, partial(WholeOperator, self._schedule.ranks, self._link))
        return DeviceUpdate(lane, self._link, Operator)


def _keys(lane: Lane, name: str) -> list[str]:
    return [slot.key for slots in lane.state.slots for slot in slots if slot.name == name]
