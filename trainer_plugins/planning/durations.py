"""How long a step takes, if its time is that of matrix products, copies, collectives and host kernels."""

from dataclasses import dataclass

from trainer_plugins.foundation import dtypes
from trainer_plugins.planning.footprint import gradient_size
from trainer_plugins.planning.planner import LanePlan, Plan, Tier


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """Each is for a second."""

    flops: float = 130e12
    link: float = 25e9  # bytes each way
    collectives: float = 25e9  # bytes that a rank sends
    host: float = 60e9  # bytes that its kernels read and write
    disk: float = 3e9  # bytes read and written


@dataclass(frozen=True, kw_only=True)
class Work:
    forward_flops: float  # of a micro-batch
    micro_batches: int = 1
    recompute: bool = False
    activation_bytes: float = 0  # that a micro-batch sends to the host and fetches again
    reference_flops: float = 0  # of a frozen second model
    reference_bytes: int = 0  # of its weights, if they stream


def step_seconds(plan: Plan, work: Work, speeds: Speeds) -> float:
    """Within a pass all resources work side by side, so the slowest sets its time."""
    lanes, everything = plan.lanes, (*plan.lanes, *plan.frozen)
    products = work.forward_flops / speeds.flops
    trained = sum(_elements(lane) for lane in lanes) / max(1, sum(spec.size for spec in plan.specs))
    weights = {lane: _elements(lane) * dtypes.itemsize(lane.traits.dtype) for lane in everything}
    gradients = {lane: _elements(lane) * gradient_size(lane) for lane in lanes}

    fetched = sum(weights[lane] / _shares(lane, 3) for lane in everything if lane.traits.streamed) / speeds.link
    gathered = _sent(plan, sum(weights[lane] for lane in everything if lane.traits.level == 3), speeds)
    activations = work.activation_bytes / speeds.link
    forward = max(products, fetched, gathered, activations)
    reference = max(work.reference_flops / speeds.flops, work.reference_bytes / speeds.link)

    leaving = [lane for lane in lanes if lane.traits.host_sum]
    backward = max(
        products * (1 + trained + work.recompute),
        fetched + activations,
        sum(gradients[lane] / _shares(lane, 2) for lane in leaving) / speeds.link,
        sum(_adding_bytes(lane, work) for lane in leaving) / speeds.host,
    )
    scattered = _sent(plan, sum(gradients[lane] for lane in lanes if lane.traits.level >= 2), speeds)
    late = {lane: gradients[lane] * (2 - lane.traits.level) for lane in lanes if lane.traits.level < 2}
    beside_last = _sent(plan, sum(size for lane, size in late.items() if not lane.traits.host_sum), speeds)
    after_last = _sent(plan, sum(size for lane, size in late.items() if lane.traits.host_sum), speeds)
    backwards = (work.micro_batches - 1) * max(backward, gathered + scattered)
    backwards += max(backward, gathered + scattered + beside_last) + after_last

    updates = {lane: _update_seconds(lane, speeds) for lane in lanes}
    beside_forward = sum(updates[lane] for lane in lanes if lane.traits.streamed and not plan.placement.level)
    published = _sent(plan, sum(weights[lane] for lane in lanes if lane.traits.level in (1, 2)), speeds)
    step = sum(updates.values()) - min(beside_forward, forward + reference) + published
    return work.micro_batches * (forward + reference) + backwards + step


def _elements(lane: LanePlan) -> int:
    return sum(spec.size for spec in lane.specs)


def _shares(lane: LanePlan, from_level: int) -> int:
    return lane.layout.ranks if lane.traits.level >= from_level else 1


def _sent(plan: Plan, size: float, speeds: Speeds) -> float:
    """The seconds of one all-gather or reduce-scatter. An all-reduce is both."""
    ranks = plan.placement.sharding.ranks if plan.placement.sharding else 1
    return size * (ranks - 1) / ranks / speeds.collectives


def _adding_bytes(lane: LanePlan, work: Work) -> float:
    """A single micro-batch lands where it stays, and is only read for its norm."""
    sums = 2 * dtypes.itemsize(str(lane.traits.host_sum)) * (work.micro_batches > 1)
    return _elements(lane) / _shares(lane, 2) * (gradient_size(lane) + sums)


def _update_seconds(lane: LanePlan, speeds: Speeds) -> float:
    traits, own = lane.traits, _elements(lane) / lane.layout.ranks
    if not traits.offloaded:
        return 0
    weights = own * dtypes.itemsize(traits.dtype)
    gradients = own * (dtypes.itemsize(traits.host_sum) if traits.host_sum else gradient_size(lane))
    on_disk = 2 * (lane.state_bytes + weights * traits.streamed) * (traits.state_tier is Tier.DISK) / speeds.disk
    if not lane.host_update:
        return max((lane.state_bytes + gradients * bool(traits.host_sum)) / speeds.link, on_disk)
    reads_weights = traits.dtype not in dtypes.HALF or (traits.streamed and traits.state_bits < 32)
    moved = gradients + weights * (1 + reads_weights) + 2 * lane.state_bytes
    down = 0 if traits.streamed else gradients * (not traits.host_sum) + weights * reads_weights
    return max(moved / speeds.host, max(down, weights * (not traits.streamed)) / speeds.link, on_disk)
