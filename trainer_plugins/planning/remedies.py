"""The changes that may speed a job up, each with what it would do to the work of a step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trainer_plugins.foundation import dtypes
from trainer_plugins.planning import durations, footprint, planner, rounding
from trainer_plugins.planning.compact import EXACT
from trainer_plugins.planning.durations import Speeds
from trainer_plugins.planning.planner import Plan, Tier
from trainer_plugins.planning.timeline import ACTIVATIONS, STATE, WEIGHTS, Row

_LINK = (Row.UPLOADS, Row.DOWNLOADS)
_ROUNDS = "(it changes the mathematics)"


class Job(NamedTuple):
    plan: Plan
    batch_size: int
    micro_batches: int
    recompute: bool
    is_automatic: bool  # whether `--offload_auto` has chosen the placement
    device_room: int  # the bytes that are free at the peak
    passes_bytes: int  # what the peak has beyond that which lasts from step to step
    host_room: int


@dataclass(frozen=True, kw_only=True)
class Remedy:
    words: str
    flags: Mapping[str, object]  # the new values of the trainer's arguments
    # By what the time of a row's spans is multiplied: of those with one name, or under None of all the others.
    factors: Mapping[tuple[Row, str | None], float] = field(default_factory=dict)
    samples: float = 1  # by what those of a step are multiplied
    passes: float = 1  # and the number of its passes
    tokens: float = 1  # and the tokens of a pass
    drops_recompute: bool = False
    expanding: float = 0  # the seconds that the card gains for each second in which weights now come up


def remedies(job: Job) -> list[Remedy]:
    """Of two that gain alike, the earlier is the better."""
    return [*_with_less_offloaded(job), *_without_recompute(job), _with_larger_steps(job), *_rounding(job.plan)]


def _with_less_offloaded(job: Job) -> Iterator[Remedy]:
    plan, offload = job.plan, job.plan.placement.offload
    if job.is_automatic or offload is None:
        return
    stored = footprint.stored(plan)
    # How much the activations would take is not known, so they stay where they are.
    if stored.host + stored.disk < job.device_room and offload.state_bits == EXACT and not offload.frozen_bits:
        gone = {(row, None): 0.0 for row in (*_LINK, Row.UPDATE, Row.DISK)}
        yield Remedy(
            words="offload no weights, gradients or state, since the card has room for them",
            flags={"offload_optimizer": False, "offload_gradients": False, "offload_parameters": False}
            | {"offload_dir": None},
            factors=gone | {(row, ACTIVATIONS): 1 for row in _LINK},
        )
    if 0 < stored.disk < job.host_room:
        flag = "--offload_parameters" if offload.parameters else "--offload_optimizer"
        yield Remedy(
            words=f"{flag} without --offload_dir, since the RAM has room",
            flags={"offload_optimizer": True, "offload_dir": None},
            factors={(Row.DISK, None): 0},
        )


def _without_recompute(job: Job) -> Iterator[Remedy]:
    """Offloaded activations would grow by an unknown factor."""
    if job.recompute and not (job.plan.placement.offload and job.plan.placement.offload.activations):
        words = "remove --recompute, if the activations then fit on the card"
        yield Remedy(words=words, flags={"recompute": False}, drops_recompute=True)


def _with_larger_steps(job: Job) -> Remedy:
    """What further micro-batches cost beside streamed weights depends on their order, so that is not estimated."""
    has_room = job.passes_bytes < job.device_room
    if has_room or footprint.streamed_bytes(job.plan):
        size = 2 * job.batch_size
        return Remedy(
            words=f"--per_device_train_batch_size {size}" + ", if that fits on the card" * (not has_room),
            flags={"per_device_train_batch_size": size},
            factors={(row, ACTIVATIONS): 2 for row in _LINK},
            samples=2,
            tokens=2,
        )
    count = 2 * job.micro_batches
    flags = {"gradient_accumulation_steps": count}
    return Remedy(words=f"--gradient_accumulation_steps {count}", flags=flags, samples=2, passes=2)


def _rounding(plan: Plan) -> Iterator[Remedy]:
    if (offload := plan.placement.offload) is None:
        return
    must_be_exact = any(spec.update.why_no_kernel or spec.update.why_exact for spec in plan.specs if spec.gradient)
    if offload.state_bits == EXACT and offload.update != "device" and not must_be_exact:
        # In RAM, 8 bits are hardly faster than 16: their loop has more arithmetic.
        in_ram = planner.plan(plan.specs, replace(plan.placement, offload=replace(offload, state_bits=16)))
        bits = 8 if any(lane.traits.state_tier is Tier.DISK for lane in plan.lanes) else 16
        compact = planner.plan(plan.specs, replace(plan.placement, offload=replace(offload, state_bits=bits)))
        if _state_bytes(compact) < _state_bytes(plan):
            factors: dict[tuple[Row, str | None], float] = {
                (Row.UPDATE, STATE): _update_bytes(in_ram) / _update_bytes(plan),
                (Row.DISK, STATE): _state_bytes(compact) / _state_bytes(plan),
            }
            words = f"--offload_state_bits {bits} {_ROUNDS}"
            yield Remedy(words=words, flags={"offload_state_bits": bits}, factors=factors)
    if offload.parameters and not offload.frozen_bits and (now := footprint.streamed_bytes(plan)):
        for bits in rounding.BITS:
            yield from _with_rounded_base(
                planner.plan(plan.specs, replace(plan.placement, offload=replace(offload, frozen_bits=bits))), bits, now
            )


def _with_rounded_base(rounded: Plan, bits: int, streamed_now: int) -> Iterator[Remedy]:
    """The card's own memory is taken to be as many times faster than the link as a typical card's."""
    specs = [spec for lane in rounded.frozen if lane.traits.frozen_bits for spec in lane.specs]
    if specs:
        share, typical = footprint.streamed_bytes(rounded) / streamed_now, Speeds()
        moved = sum(spec.size * dtypes.itemsize(spec.dtype) / 2 for spec in specs) * rounding.OPERATOR_BYTES[bits]
        yield Remedy(
            words=f"--offload_frozen_bits {bits} {_ROUNDS}",
            flags={"offload_frozen_bits": bits},
            factors={(Row.UPLOADS, WEIGHTS): share, (Row.DISK, WEIGHTS): share},
            expanding=moved / streamed_now * typical.link / typical.device,
        )


def _state_bytes(plan: Plan) -> int:
    return sum(lane.state_bytes for lane in plan.lanes if lane.traits.offloaded)


def _update_bytes(plan: Plan) -> float:
    return sum(durations.host_update_bytes(lane) for lane in plan.lanes if lane.traits.offloaded)
