"""How long a step takes, if its time is that of matrix products, copies, collectives and host kernels."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from trainer_plugins.foundation import dtypes
from trainer_plugins.planning.compact import EXACT
from trainer_plugins.planning.footprint import SUM_BYTES, gradient_size
from trainer_plugins.planning.planner import LanePlan, Plan, Tier
from trainer_plugins.planning.rounding import OPERATOR_BYTES
from trainer_plugins.planning.specs import MASTER


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """Each is for a second."""

    flops: float = 130e12
    link: float = 25e9  # bytes each way
    collectives: float = 25e9  # bytes that a rank sends
    host: float = 60e9  # bytes that its kernels read and write
    disk: float = 3e9  # bytes read and written
    device: float = 900e9  # bytes that its elementwise operators read and write


@dataclass(frozen=True, kw_only=True)
class Work:
    forward_flops: float  # of a micro-batch
    micro_batches: int = 1
    rounds: int | None = None  # in which they run: see `rounds.py`. None is one micro-batch a round
    recompute: bool = False
    repeated_flops: float = 0  # that its backward pass adds for what has run in pieces
    activation_bytes: float = 0  # that a micro-batch sends to the host and fetches again
    reference_flops: float = 0  # of a frozen second model
    reference_bytes: int = 0  # of its weights, if they stream
    cached_bytes: float = 0  # of the frozen weights in files, so many stay in the system's cache


class _Round(NamedTuple):
    """The seconds of its passes."""

    forward: float
    backward: float
    host: float  # the part of the backward pass in which host kernels run


def step_seconds(plan: Plan, work: Work, speeds: Speeds) -> float:
    """Within a pass all resources work side by side, so the slowest sets its time."""
    count = work.rounds or work.micro_batches
    size, larger = divmod(work.micro_batches, count)
    sizes = [size + 1] * larger + [size] * (count - larger)
    kinds = Counter((size, number == 0, number == count - 1) for number, size in enumerate(sizes))
    rounds = [
        (times, _round(plan, work, speeds, size, is_first=is_first, is_last=is_last))
        for (size, is_first, is_last), times in kinds.items()
    ]
    passes = sum(times * (one.forward + one.backward) for times, one in rounds)

    lanes = plan.lanes
    averaged = sum(_averaged_bytes(lane) for lane in lanes if lane.traits.host_sum)
    published = sum(_weight_bytes(lane) for lane in lanes if lane.traits.level in (1, 2))
    background = [lane for lane in lanes if lane.traits.streamed and not plan.placement.level]
    in_step = sum(_update_seconds(lane, speeds) for lane in lanes if lane not in background)
    _, first = rounds[0]
    return passes + _sent(plan, averaged + published, speeds) + in_step + _delay(background, first, speeds)


def _round(plan: Plan, work: Work, speeds: Speeds, size: int, *, is_first: bool, is_last: bool) -> _Round:
    """Of `size` micro-batches. Products and activations count for each, and weights and gradients once."""
    lanes, everything = plan.lanes, (*plan.lanes, *plan.frozen)
    products = size * work.forward_flops / speeds.flops
    trained = sum(_elements(lane) for lane in lanes) / max(1, sum(spec.size for spec in plan.specs))
    fetched = sum(lane.weight_bytes / _shares(lane, 3) for lane in everything if lane.traits.streamed) / speeds.link
    filed = sum(lane.weight_bytes for lane in plan.frozen if lane.traits.weights_tier is Tier.DISK)
    read = max((filed - work.cached_bytes) / speeds.disk, 2 * filed / speeds.host)  # a read is also a copy in RAM
    expanded = sum(_elements(lane) * OPERATOR_BYTES[bits] for lane in plan.frozen if (bits := lane.traits.frozen_bits))
    gathered = _sent(plan, sum(_weight_bytes(lane) for lane in everything if lane.traits.level == 3), speeds)
    activations = size * work.activation_bytes / speeds.link
    forward = max(products + expanded / speeds.device, fetched, read, gathered, activations)
    slowest = min(speeds.link, speeds.disk) if plan.placement.directory else speeds.link
    reference = max(size * work.reference_flops / speeds.flops, work.reference_bytes / slowest)

    leaving = {lane: _elements(lane) / _shares(lane, 2) for lane in lanes if lane.traits.host_sum}
    down = sum(count * _leaving_size(lane, size) for lane, count in leaving.items())
    added = sum(count * _adding_size(lane, work, size, is_first=is_first) for lane, count in leaving.items())
    reduced = sum(_elements(lane) * gradient_size(lane) for lane in lanes if lane.traits.level >= 2)
    reduced += is_last * sum(_averaged_bytes(lane) for lane in lanes if not lane.traits.host_sum)
    backward = max(
        products * (1 + trained + work.recompute)
        + size * work.repeated_flops / speeds.flops
        + expanded / speeds.device,
        read,
        fetched + activations,
        down / speeds.link,
        added / speeds.host,
        gathered + _sent(plan, reduced, speeds),
    )
    return _Round(forward + reference, backward, added / speeds.host)


def _delay(lanes: list[LanePlan], first: _Round, speeds: Speeds) -> float:
    """By how much the update of streamed weights holds up the first round of the next step, under which it runs.

    Whole, it has only the forward pass. Split, it computes just the new weights there, and writes the state back under
    the backward pass. For bf16 weights with fp32 sums that is 18 and 28 bytes an element, in place of 30.
    """
    whole = {lane: _update_seconds(lane, speeds) for lane in lanes}
    split = [lane for lane in lanes if _can_split(lane)]
    read = sum(_update_gradient_bytes(lane) + lane.state_bytes for lane in split)
    early = (read + sum(map(_weight_bytes, split))) / speeds.host
    early += sum(seconds for lane, seconds in whole.items() if lane not in split)
    late = (read + sum(lane.state_bytes for lane in split)) / speeds.host
    when_whole = max(0, sum(whole.values()) - first.forward)
    return min(when_whole, max(0, early - first.forward) + max(0, late + first.host - first.backward))


def _can_split(lane: LanePlan) -> bool:
    """Whether it is exact Adam, with master weights, in RAM."""
    traits, slots = lane.traits, {slot.name for slot in lane.traits.slots}
    is_exact_in_ram = traits.state_bits == EXACT and traits.state_tier is Tier.HOST
    return lane.host_update and is_exact_in_ram and {MASTER, "moment1", "moment2"} <= slots


def _elements(lane: LanePlan) -> int:
    return sum(spec.size for spec in lane.specs)


def _weight_bytes(lane: LanePlan) -> int:
    return _elements(lane) * dtypes.itemsize(lane.traits.dtype)


def _averaged_bytes(lane: LanePlan) -> int:
    """The gradients that are exchanged once a step. Level 0 counts them twice, for its all-reduce."""
    return _elements(lane) * gradient_size(lane) * max(0, 2 - lane.traits.level)


def _shares(lane: LanePlan, from_level: int) -> int:
    return lane.layout.ranks if lane.traits.level >= from_level else 1


def _sent(plan: Plan, size: float, speeds: Speeds) -> float:
    """The seconds of one all-gather or reduce-scatter. An all-reduce is both."""
    ranks = plan.placement.sharding.ranks if plan.placement.sharding else 1
    return size * (ranks - 1) / ranks / speeds.collectives


def _is_summed_first(lane: LanePlan, size: int) -> bool:
    """Whether a round of that size sends down its fp32 sum. From level 2 on, it reduces in the gradient's own type."""
    return size > 1 and lane.traits.level < 2


def _leaving_size(lane: LanePlan, size: int) -> int:
    return max(SUM_BYTES * _is_summed_first(lane, size), gradient_size(lane))


def _adding_size(lane: LanePlan, work: Work, size: int, *, is_first: bool) -> int:
    """What the host moves for an element. A gradient that lands where it stays is only read, for its norm."""
    lands = work.micro_batches == 1 or (is_first and _is_summed_first(lane, size))
    return _leaving_size(lane, size) + (0 if lands else 2 * dtypes.itemsize(str(lane.traits.host_sum)))


def _update_gradient_bytes(lane: LanePlan) -> float:
    host_sum = lane.traits.host_sum
    return _elements(lane) / lane.layout.ranks * (dtypes.itemsize(host_sum) if host_sum else gradient_size(lane))


def _update_seconds(lane: LanePlan, speeds: Speeds) -> float:
    traits = lane.traits
    if not traits.offloaded:  # gradients that have added up on the host come back for it
        return _update_gradient_bytes(lane) / speeds.link if traits.host_sum else 0
    weights, gradients = _weight_bytes(lane) / lane.layout.ranks, _update_gradient_bytes(lane)
    on_disk = 2 * (lane.state_bytes + weights * traits.streamed) * (traits.state_tier is Tier.DISK) / speeds.disk
    if not lane.host_update:
        return max((lane.state_bytes + gradients * bool(traits.host_sum)) / speeds.link, on_disk)
    down = 0 if traits.streamed else gradients * (not traits.host_sum) + weights * _reads_weights(lane)
    return max(host_update_bytes(lane) / speeds.host, max(down, weights * (not traits.streamed)) / speeds.link, on_disk)


def host_update_bytes(lane: LanePlan) -> float:
    """What its kernel reads and writes."""
    weights = _weight_bytes(lane) / lane.layout.ranks
    return _update_gradient_bytes(lane) + weights * (1 + _reads_weights(lane)) + 2 * lane.state_bytes


def _reads_weights(lane: LanePlan) -> bool:
    return lane.traits.dtype not in dtypes.HALF or (lane.traits.streamed and lane.traits.state_bits < EXACT)
