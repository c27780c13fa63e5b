"""Builds what a blueprint describes. This is the one place that chooses among the kinds of weights and gradients."""

from collections.abc import Callable, Sequence
from functools import partial

from trainer_plugins.compat.paddle import collectives, grads, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import progress
from trainer_plugins.gradients.flat_gradients import FlatGradients
from trainer_plugins.gradients.gradients import Expected, Gradients
from trainer_plugins.gradients.host_sums import HostSums
from trainer_plugins.gradients.separate_gradients import SeparateGradients
from trainer_plugins.gradients.sums import DeviceSums, Sums
from trainer_plugins.gradients.taken_gradients import TakenGradients
from trainer_plugins.memory import host_memory, scratch
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.compact_store import CompactStore
from trainer_plugins.memory.disk import DiskStore
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.optimizer_state import State
from trainer_plugins.memory.pages import PagedBlocks, Pager
from trainer_plugins.memory.pressure import Cost
from trainer_plugins.memory.stores import MemoryStore, Store
from trainer_plugins.memory.values import WholeValues
from trainer_plugins.parallel.exchange import Edited, Exchange, RankExchange
from trainer_plugins.parallel.fingerprints import Copies
from trainer_plugins.parallel.schedule import schedule_of
from trainer_plugins.parallel.sharded_gradients import ShardedGradients
from trainer_plugins.parallel.sharded_values import ShardedValues
from trainer_plugins.parallel.weight_shards import WeightShards
from trainer_plugins.parallel.whole_operator import WholeOperator
from trainer_plugins.planning.compact import EXACT
from trainer_plugins.planning.planner import LanePlan, Tier
from trainer_plugins.step import weight_places
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.streaming.residency import Residency
from trainer_plugins.updates.background_update import BackgroundUpdate
from trainer_plugins.updates.device_update import DeviceUpdate
from trainer_plugins.updates.host_update import HostUpdate
from trainer_plugins.updates.lane import Lane, Update
from trainer_plugins.updates.operator import Operator
from trainer_plugins.weights.flat_weights import FlatWeights
from trainer_plugins.weights.paged_weights import PagedWeights
from trainer_plugins.weights.separate_weights import SeparateWeights
from trainer_plugins.weights.sharded_weights import ShardedWeights
from trainer_plugins.weights.streamed_weights import StreamedWeights
from trainer_plugins.weights.watched_weights import WatchedWeights
from trainer_plugins.weights.weights import Weights


class Assembly:
    """The lanes and all that serves them. If building fails, say for lack of memory, the model is left plain."""

    def __init__(self, blueprint: Blueprint, link: Link) -> None:
        self._blueprint, self._link = blueprint, link
        parallel, plan = blueprint.parallel, blueprint.plan
        self._schedule = schedule_of(parallel.ranks) if parallel else None
        self._weights: dict[LanePlan, Weights] = {}
        self._sharded: list[ShardedWeights] = []
        self._paged: list[PagedWeights] = []
        self._pager = blueprint.cache.pager if blueprint.cache else None
        self._gradients: list[Gradients] = []
        self._streamed_sums: dict[LanePlan, HostSums] = {}
        self._watched: list[WatchedWeights] = []
        self.residency = weight_places.arrange(blueprint, link)
        self.edited_weights: list[Edited] = []
        self.sharded_gradients: list[Edited] = []
        splits = {axis: collectives.along(mesh, axis) for axis, mesh in blueprint.splits.items()}
        try:
            for planned in (*plan.lanes, *plan.frozen):
                if planned.traits.gradient or planned.traits.level == 3 or planned.traits.is_paged:
                    self._weights[planned] = self._weights_of(planned)
            if self.residency and self._paged:
                weight_places.page(blueprint, self.residency, self._paged)
            if self._schedule and self.residency and self._sharded:
                weight_places.shard(blueprint, self.residency, self._sharded, self._schedule)
            with progress.bar(progress.PINNING):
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

    def hidden_state(self) -> dict[tuple[Lane, str], WholeValues]:
        """The slots that are sharded, coded or paged, by lane and name."""
        found: dict[tuple[Lane, str], WholeValues] = {}
        for lane in self.lanes:
            for name in (slot.name for slot in lane.traits.slots if slot.width):
                values = lane.state.store.values(name, self._link)
                if self._schedule and lane.layout.ranks > 1:
                    found[lane, name] = ShardedValues(
                        values, lane.layout, _keys(lane, name), self._link, self._schedule
                    )
                elif lane.state.store.is_coded(name) or lane.state.store.columns[name].is_paged:
                    found[lane, name] = WholeValues(values, lane.layout, self._link)
        return found

    def copies(
        self,
        changed: set[int],
        read: Callable[[int], Tensor | None],
        names: Sequence[str],
        more: Callable[[], set[int]] = set,
    ) -> Copies:
        def on_host(index: int) -> Tensor | None:
            return None if (found := read(index)) is None else self._link.to_host(tensors.contiguous(found))

        assert self._schedule
        return Copies(changed, more, on_host, names, self._schedule)

    def release(self) -> None:
        """Leaves a plain model behind. Gradients go first, which makes room for whole weights."""
        while self._gradients:
            self._gradients.pop().release()
        while self._watched:
            self._watched.pop().release()
        if self._schedule and not self._blueprint.placement.level:  # sharded state outlasts training
            self._schedule.guard_collectives(on=False)
        if self.residency and self._paged:
            self.residency.has_left_pages = True
        if self.residency and self._sharded:
            weight_places.unshard(self._blueprint, self.residency, self._sharded, self._link)
        self.residency, self._sharded, self._paged = None, [], []
        while self._weights:
            self._weights.popitem()[1].release()

    def _weights_of(self, plan: LanePlan) -> Weights:
        params, layout, link = self._blueprint.params_of(plan), plan.layout, self._link
        names = [spec.name for spec in plan.specs]
        if self._schedule and plan.traits.level == 3:
            shards = WeightShards(names, self._shares_of(plan), layout, link, self._schedule)
            self.edited_weights.append(shards.values)
            self._sharded.append(ShardedWeights(params, layout, shards, link))
            return self._sharded[-1]
        if self.residency and plan.traits.streamed:
            return self._streamed_weights(plan, self.residency)
        if self._pager and plan.traits.is_paged:
            return self._paged_weights(plan, self._pager)
        weights = FlatWeights(params, layout, link) if plan.flat else SeparateWeights(params, link)
        if layout.ranks > 1:
            self._watched.append(WatchedWeights(params))
            self.edited_weights.append(self.copies(self._watched[-1].changed, params.__getitem__, names))
        return weights

    def _streamed_weights(self, plan: LanePlan, residency: Residency) -> Weights:
        params, directory = self._blueprint.params_of(plan), self._blueprint.placement.directory
        weights = StreamedWeights(params, residency.groups, plan.layout, directory)
        if plan.layout.ranks > 1:
            names = [spec.name for spec in plan.specs]
            self.edited_weights.append(
                self.copies(set(), lambda index: weights.copies[index].home, names, weights.edited)
            )
        return weights

    def _paged_weights(self, plan: LanePlan, pager: Pager) -> Weights:
        weights = PagedWeights(self._blueprint.params_of(plan), plan.layout, plan.traits.dtype, pager, self._link)
        self._paged.append(weights)
        if plan.layout.ranks > 1:
            names, places = [spec.name for spec in plan.specs], plan.layout.places
            self.edited_weights.append(
                self.copies(set(), lambda index: weights.column.view(places[index]), names, weights.edited)
            )
        return weights

    def _shares_of(self, plan: LanePlan) -> Blocks:
        lengths, dtype, directory = (
            plan.layout.lengths(whole=False),
            plan.traits.dtype,
            self._blueprint.placement.directory,
        )
        if not plan.traits.streamed and self._pager:
            return PagedBlocks(self._pager, lengths, dtype, Cost.WEIGHTS)
        if not plan.traits.streamed:
            return Blocks([self._link.zeros(1, dtype) for _ in lengths])  # each grows as its weights leave
        if directory:
            return Blocks(scratch.buffers(directory, lengths, dtype))
        return Blocks(host_memory.zeros(lengths, dtype, Copied.EACH_PASS))

    def _lane(self, plan: LanePlan) -> Lane:
        blueprint, traits = self._blueprint, plan.traits
        self._gradients.append(self._gradients_of(plan))
        rule = blueprint.rule.narrowed(str(traits.gradient), traits.slots)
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
        store, weights = self._plain_store_of(plan), self._weights[plan]
        if plan.traits.state_bits == EXACT:
            return store
        compact = CompactStore(store, plan.layout, weights.column, self._blueprint.placement.directory)
        if compact.shared and isinstance(weights, StreamedWeights):
            for index, copy in enumerate(weights.copies):
                copy.around_edit = compact.shared.watcher(index)
        return compact

    def _plain_store_of(self, plan: LanePlan) -> Store:
        large, directory = plan.stored_slots, self._blueprint.placement.directory
        if large and directory and plan.traits.state_tier is Tier.DISK:
            copied = Copied.NEVER if plan.host_update else Copied.EACH_BUCKET
            return DiskStore(plan.layout, large, self._link, directory, copied)
        copied = Copied.NEVER if plan.host_update else Copied.EACH_STEP
        return MemoryStore(plan.layout, large, self._link, copied if plan.traits.offloaded else None, self._pager)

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
            sums = self._sums_of(plan, whole=False)
            gradients = ShardedGradients(
                expected,
                layout,
                sums,
                link,
                self._schedule,
                parallel.syncing,
                wrapped=wrapped,
                is_level_3=traits.level == 3,
            )
            self.sharded_gradients.append(gradients)
            return gradients
        if not (plan.flat or traits.host_sum):
            return SeparateGradients(expected, link)
        # The backward pass cannot add into a flat view a gradient that is distributed, or that `master_grad` widens
        # afterwards. Flat views meet those with a new layout, which would lose what other lanes have taken by then.
        if self.residency and traits.streamed and traits.host_sum:
            on_host = HostSums(layout, traits.host_sum, expected.form, link, whole=True, measures=not parallel)
            self._streamed_sums[plan] = on_host
            taken = TakenGradients(expected, layout, on_host, link, wrapped=wrapped)
            for index, param in enumerate(expected.params):
                if copy := self.residency.groups.host_copy(param):
                    copy.row_sink = partial(taken.add_rows, on_host, index)
            return taken
        if takes or blueprint.distributed or expected.form != grads.expected_dtype(expected.params[0]):
            return TakenGradients(expected, layout, self._sums_of(plan, whole=True), link, wrapped=wrapped)
        return FlatGradients(expected, layout, link)

    def _sums_of(self, plan: LanePlan, *, whole: bool) -> Sums:
        if plan.traits.host_sum:
            is_final = not (whole and self._schedule)  # otherwise the ranks have yet to average them
            return HostSums(
                plan.layout, plan.traits.host_sum, str(plan.traits.gradient), self._link, whole=whole, measures=is_final
            )
        return DeviceSums(plan.layout, str(plan.traits.gradient), self._link, self._pager, whole=whole)

    def _update(self, plan: LanePlan, lane: Lane) -> Update:
        if plan.host_update and lane.rule.kernel:
            sums, accumulates = self._streamed_sums.get(plan), self._blueprint.placement.accumulates
            background = BackgroundUpdate(lane, self._link.worker, sums, accumulates=accumulates)
            return HostUpdate(lane, lane.rule.kernel, self._link, background)
        if self._schedule and plan.layout.ranks > 1 and not lane.rule.elementwise:
            return DeviceUpdate(lane, self._link, partial(WholeOperator, self._schedule.ranks, self._link))
        return DeviceUpdate(lane, self._link, Operator)


def _keys(lane: Lane, name: str) -> list[str]:
    return [slot.key for slots in lane.state.slots for slot in slots if slot.name == name]
