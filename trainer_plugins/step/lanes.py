"""Builds what a plan describes: the storage and the update of each lane, and the exchange between ranks."""

from collections import defaultdict
from functools import partial

from trainer_plugins.buckets import Layout
from trainer_plugins.compat import collectives, gradients, tensors
from trainer_plugins.parallel.exchange import Exchange, RankExchange
from trainer_plugins.parallel.gathering import Gatherer
from trainer_plugins.parallel.schedule import Schedule
from trainer_plugins.parallel.sharded_gradients import ShardedGradients
from trainer_plugins.parallel.sharded_weights import ShardedWeights
from trainer_plugins.parallel.whole_operator import WholeOperator
from trainer_plugins.step.lane_plan import LanePlan
from trainer_plugins.step.plan import Plan
from trainer_plugins.storage.disk import DiskStore
from trainer_plugins.storage.flat_gradients import FlatGradients
from trainer_plugins.storage.flat_weights import FlatWeights
from trainer_plugins.storage.gradients import SPARSE, Gradients
from trainer_plugins.storage.host_sums import HostSums
from trainer_plugins.storage.link import Link
from trainer_plugins.storage.state import State
from trainer_plugins.storage.stores import MemoryStore, Store
from trainer_plugins.storage.sums import Sums
from trainer_plugins.storage.taken_gradients import TakenGradients
from trainer_plugins.storage.weights import Weights
from trainer_plugins.updates.device import DeviceUpdate
from trainer_plugins.updates.host import HostUpdate
from trainer_plugins.updates.lane import Lane
from trainer_plugins.updates.operator import Operator


class Lanes:
    """If building fails, say for lack of memory, the model is left a plain model."""

    def __init__(self, plan: Plan, link: Link) -> None:
        self._plan, self._link = plan, link
        parallel = plan.options.parallel
        self._schedule = Schedule(parallel.ranks) if parallel else None
        self._weights: list[Weights] = []
        self._gradients: list[Gradients] = []
        splits = {axis: collectives.along(mesh, axis) for axis, mesh in plan.splits.items()}
        self.exchange = Exchange(splits)
        try:
            self.lanes = [self._lane(planned) for planned in plan.lanes]
            self.updates = [self._update(*pair) for pair in zip(plan.lanes, self.lanes, strict=True)]
            if self._schedule:
                self.exchange = RankExchange(self.lanes, self._schedule, self._gatherer(self._schedule), link, splits)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Leaves a plain model behind. Gradients go first, which makes room for whole weights."""
        while self._gradients:
            self._gradients.pop().release()
        self.exchange.release()
        while self._weights:
            self._weights.pop().release()

    def _lane(self, plan: LanePlan) -> Lane:
        slots = [member.slots for member in plan.members]
        self._weights.append(self._weights_of(plan))
        self._gradients.append(self._gradients_of(plan))
        if parallel := self._plan.options.parallel:
            self._gradients[-1].axis = parallel.axis
        large = [slot for slot in slots[0] if slot.width]
        if large and (directory := self._plan.directory_of(plan)):
            store: Store = DiskStore(plan.layout, large, self._link, directory)
        else:
            store = MemoryStore(plan.layout, large, self._link, plan.traits.offloaded)
        state = State(plan.layout, slots, list(plan.rule.powers), store, self._link)
        weights, grads = self._weights[-1], self._gradients[-1]
        return Lane(plan.layout, plan.rule, plan.settings, state, weights, grads, plan.traits.split_axes)

    def _is_flat(self, plan: LanePlan) -> bool:
        return (self._plan.options.flatten or self._schedule is not None) and plan.traits.gradient != SPARSE

    def _weights_of(self, plan: LanePlan) -> Weights:
        params = plan.settings.params
        if self._schedule and plan.traits.level == 3:
            return ShardedWeights(params, plan.layout, self._link, self._schedule)
        return FlatWeights(params, plan.layout, self._link) if self._is_flat(plan) else Weights(params, self._link)

    def _gradients_of(self, plan: LanePlan) -> Gradients:
        params, form, layout, link = plan.settings.params, plan.traits.gradient, plan.layout, self._link
        sum_dtype, takes = plan.traits.host_sum, self._plan.options.takes_gradients
        wrapped = takes and bool(self._plan.options.parallel and self._plan.options.parallel.wrapped)
        if self._schedule and plan.traits.level >= 2:
            sums = HostSums(layout, sum_dtype, False, link) if sum_dtype else Sums(layout, form, False, link)
            return ShardedGradients(params, form, layout, sums, link, wrapped, self._schedule)
        if sum_dtype:
            return TakenGradients(params, form, layout, HostSums(layout, sum_dtype, True, link), link, wrapped)
        if not self._is_flat(plan):
            return Gradients(params, form, link)
        # The backward pass cannot add into a flat view a gradient that is distributed, or that `master_grad` widens
        # afterwards. Flat views meet those with a new layout, which would lose what other lanes have taken by then.
        if self._plan.distributed or form != gradients.expected_dtype(params[0]) or takes:
            return TakenGradients(params, form, layout, Sums(layout, form, True, link), link, wrapped)
        return FlatGradients(params, form, layout, link)

    def _update(self, plan: LanePlan, lane: Lane) -> HostUpdate | DeviceUpdate:
        if plan.on_host:
            return HostUpdate(lane, self._link)
        if self._schedule and plan.layout.ranks > 1 and not plan.rule.elementwise:
            return DeviceUpdate(lane, self._link, partial(WholeOperator, self._schedule.ranks, self._link))
        return DeviceUpdate(lane, self._link, Operator)

    def _gatherer(self, schedule: Schedule) -> Gatherer | None:
        parallel = self._plan.options.parallel
        if parallel is None or parallel.level < 3:
            return None
        frozen = defaultdict(list)
        for param in self._plan.frozen_to_shard():
            frozen[tensors.dtype_name(param.dtype)].append(param)
        for params in frozen.values():
            layout: Layout = self._plan.layout_of(params, self._plan.options.bucket_bytes // 4, True, 3)
            self._weights.append(ShardedWeights(params, layout, self._link, schedule))
        gatherer = Gatherer(parallel.model, [w for w in self._weights if isinstance(w, ShardedWeights)], schedule)
        for lane in self.lanes:
            if isinstance(lane.weights, ShardedWeights) and isinstance(lane.gradients, ShardedGradients):
                lane.gradients.on_complete = partial(gatherer.gradients_done, lane.weights)
        return gatherer
