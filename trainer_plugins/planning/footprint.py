"""The bytes that a plan takes on each tier of one rank, activations aside."""

from collections import deque
from typing import NamedTuple

from trainer_plugins.foundation import dtypes
from trainer_plugins.planning import rounding
from trainer_plugins.planning.depths import DISK_WINDOWS, UPDATE_WINDOWS, UPLOADS_FROM_FILES, ahead, landing_elements
from trainer_plugins.planning.groups import group_sizes
from trainer_plugins.planning.planner import LanePlan, Plan, Tier
from trainer_plugins.planning.specs import SPARSE

SUM_BYTES = 4  # of an element of the gradients that a round adds up on the device


class Footprint(NamedTuple):
    device: int
    host: int
    disk: int


def stored(plan: Plan) -> Footprint:
    """What a run holds from its first step to its last: weights, gradients and state."""
    return Footprint(*map(sum, zip(*by_kind(plan).values(), strict=True)))


def by_kind(plan: Plan) -> dict[str, Footprint]:
    gradients, state = dict.fromkeys(Tier, 0), dict.fromkeys(Tier, 0)
    for lane in plan.lanes:
        gradients[Tier.HOST if lane.traits.host_sum else Tier.DEVICE] += _gradients(lane)
        state[lane.traits.state_tier] += lane.state_bytes
        state[Tier.HOST] += lane.scale_bytes
    return {
        "weights": Footprint(*(_weights(plan, tier) for tier in Tier)),
        "gradients": Footprint(*gradients.values()),
        "optimizer state": Footprint(*state.values()),
    }


def device_state(plan: Plan) -> int:
    return sum(lane.state_bytes for lane in plan.lanes if not lane.traits.offloaded)


def peak(plan: Plan) -> Footprint:
    """The same with what exists for a moment, and with the windows through which buckets pass."""
    device, host, disk = stored(plan)
    device += passing(plan)
    if plan.placement.level == 3 and not plan.placement.offloads_parameters:
        whole = [spec.weight_bytes for spec in plan.specs]  # as they are when training ends, if there is room
        device = max(device, device_state(plan) + sum(whole) + max(whole))
    return Footprint(device, host + sum(_host_windows(lane, plan) for lane in plan.lanes) + _read_ahead(plan), disk)


def passing(plan: Plan) -> int:
    """The weights and gradients that are on the device for a moment."""
    return max([in_backward(plan) + _fetched(plan), *(_in_step(lane) for lane in plan.lanes)])


def group_bytes(plan: Plan) -> list[int]:
    """Of each group of weights that is streamed or gathered."""
    return _group_bytes(plan, [*plan.lanes, *plan.frozen])


def prefetched(plan: Plan) -> int:
    """The groups that are on their way while a layer runs. Rounded ones wait as codes, which may be there anyway."""
    rounded = [lane for lane in plan.frozen if lane.traits.frozen_bits]
    if not rounded or any(lane.traits.visits for lane in plan.lanes):
        return ahead(group_bytes(plan))
    return int(ahead(group_bytes(plan)) * max(_stored_share(lane) * lane.traits.streamed for lane in rounded))


def expanding(plan: Plan) -> int:
    """The largest group of rounded weights, with all that it takes to make them from their codes."""

    def of_lane(lane: LanePlan, bits: int) -> int:
        size = max(_group_bytes(plan, [lane]))
        codes = int(size * _stored_share(lane)) * lane.traits.streamed
        return size + codes + rounding.temporary_bytes(size // dtypes.itemsize(lane.traits.dtype), bits)

    return max((of_lane(lane, bits) for lane in plan.frozen if (bits := lane.traits.frozen_bits)), default=0)


def streamed_bytes(plan: Plan) -> int:
    """Of the weights that this rank uploads in a pass."""
    return _weights(plan, Tier.HOST) + _weights(plan, Tier.DISK)


def round_sums(plan: Plan) -> int:
    """The fp32 gradients that a round of several micro-batches adds: one group's grow while another's go down."""
    groups = _group_bytes(plan, plan.lanes)
    if not groups:
        return 0
    element = min(dtypes.itemsize(lane.traits.dtype) for lane in plan.lanes)
    typical = ahead(groups) // 2
    return (max(groups) + typical) // element * SUM_BYTES


def gradient_size(lane: LanePlan) -> int:
    """The bytes of an element of its gradients, as the backward pass gives them."""
    return 0 if lane.traits.gradient in (None, SPARSE) else dtypes.itemsize(str(lane.traits.gradient))


def _group_bytes(plan: Plan, lanes: list[LanePlan]) -> list[int]:
    specs = [spec for lane in lanes if lane.traits.visits or lane.traits.level == 3 for spec in lane.specs]
    sizes, scopes = [spec.weight_bytes for spec in specs], [spec.scopes for spec in specs]
    return group_sizes(sizes, scopes, plan.placement.group_bytes)


def _weights(plan: Plan, tier: Tier) -> int:
    lanes = (*plan.lanes, *plan.frozen)
    planned = sum(spec.weight_bytes for lane in lanes for spec in lane.specs)
    unplanned = sum(spec.weight_bytes for spec in plan.specs) - planned
    own = (
        lane.weight_bytes // (lane.layout.ranks if lane.traits.level == 3 else 1)
        for lane in lanes
        if lane.traits.weights_tier is tier
    )
    return sum(own) + unplanned * (tier is Tier.DEVICE)


def _gradients(lane: LanePlan) -> int:
    shards = lane.layout.ranks if lane.traits.level >= 2 else 1
    size = dtypes.itemsize(lane.traits.host_sum) if lane.traits.host_sum else gradient_size(lane)
    return lane.layout.size // shards * size


def in_backward(plan: Plan) -> int:
    """Gradients that the backward pass has just made or that are on their way out, and gathered weights."""
    if not plan.lanes:
        return 0
    placement, size = plan.placement, max(map(gradient_size, plan.lanes))
    bucket = max(lane.layout.largest_share * lane.layout.ranks for lane in plan.lanes)
    trained = [spec for spec in plan.specs if spec.gradient]
    largest = max(spec.size for spec in trained)
    tied_copies = 1 if placement.offloads_parameters else 3  # two gradients, and then their sum
    fresh = max(spec.size * (tied_copies if spec.tied else 1) for spec in trained)
    if placement.sharding is None or placement.level < 2:
        return size * max(fresh, _leaving_blocks(plan) if placement.offloads_gradients else 0)
    under_way = _leaving([spec.size for spec in trained], again=False)
    reduced = under_way // placement.sharding.ranks + largest
    if placement.level == 3:  # the gathered weights, and a block of gradients
        groups = group_bytes(plan) or [0]
        copies = 2 if max(groups) <= size * largest else 1  # a whole layer's peak is past its largest gradient
        return max(groups) + ahead(groups) + size * (max(fresh, copies * largest) + reduced)
    unfinished = min(sum(spec.size for spec in trained), max(largest, bucket) + 2 * bucket)
    return size * (max(fresh, largest + unfinished) + reduced)


def _fetched(plan: Plan) -> int:
    """The weights of the layer that runs, and those that come next. Level 3 counts its own."""
    groups = group_bytes(plan)
    if not groups or plan.placement.level == 3:
        return 0
    if not (rounded := expanding(plan)):
        return min(max(groups) + ahead(groups), sum(groups))
    exact = _group_bytes(plan, [lane for lane in (*plan.lanes, *plan.frozen) if not lane.traits.frozen_bits])
    largest = max(exact, default=0)  # as a rule the output layer, which is on its way while the last layers run
    return max(max(largest, rounded) + prefetched(plan), rounded + largest)


def _stored_share(lane: LanePlan) -> float:
    return lane.weight_bytes / sum(spec.weight_bytes for spec in lane.specs)


def _read_ahead(plan: Plan) -> int:
    """Frozen groups on their way from files: the one that is needed, those after it, and those that are going up."""
    lanes = [lane for lane in plan.frozen if lane.traits.weights_tier is Tier.DISK and lane.traits.level < 3]
    shares = {lane: _stored_share(lane) for lane in lanes}
    groups = [int(size * shares[lane]) for lane in lanes for size in _group_bytes(plan, [lane])]
    return min(sum(groups), max(groups) + ahead(groups) + UPLOADS_FROM_FILES * ahead(groups) // 2) if groups else 0


def _leaving_blocks(plan: Plan) -> int:
    """The elements on their way down, with the parts of the block that is being joined."""
    blocks = [block for lane in plan.lanes if lane.traits.host_sum for block in lane.layout.blocks]
    joined = max((block.size for block in blocks if len(block.params) > 1), default=0)
    return _leaving([block.size for block in blocks], again=plan.placement.accumulates) + joined


def _leaving(sizes: list[int], *, again: bool) -> int:
    """The most elements of gradients that are on the device together, by the rule of `InFlight`."""
    under_way: deque[int] = deque()
    most = total = 0
    for size in sizes[::-1] * (1 + again):
        under_way.append(size)
        total += size
        most = max(most, total)
        while len(under_way) > 1 and total >= 2 * under_way[0]:
            total -= under_way.popleft()
    return most


def _in_step(lane: LanePlan) -> int:
    """A bucket that is being reduced."""
    share = lane.layout.largest_share
    staged = share * lane.layout.ranks if lane.traits.host_sum else 0
    return gradient_size(lane) * (share + staged) if lane.traits.level == 1 else 0


def _host_windows(lane: LanePlan, plan: Plan) -> int:
    traits, layout = lane.traits, lane.layout
    total = 0
    if lane.host_update and plan.placement.has_device:
        staged = dtypes.itemsize(traits.dtype) * (not traits.streamed) + (0 if traits.host_sum else gradient_size(lane))
        total += min(UPDATE_WINDOWS, layout.bucket_count) * layout.largest_share * staged
    if traits.host_sum and plan.placement.accumulates:
        total += landing_elements(layout.largest_block, layout.capacity, layout.size) * gradient_size(lane)
    if traits.state_tier is Tier.DISK:
        state = sum(slot.element_bytes for slot in lane.stored_slots)
        total += min(DISK_WINDOWS, layout.bucket_count) * layout.largest_share * state
    return total
