"""The changes that may speed a job up, each with what it would do to the work of a step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trainer_plugins.planning import durations, footprint, planner, rounding
from trainer_plugins.planning.compact import EXACT
from trainer_plugins.planning.durations import Speeds
from trainer_plugins.planning.placement import Offload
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
    other_streamed_bytes: int  # that come up in a pass and are not in the plan: large buffers, and a second model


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
    updates_on_card: bool = False
    expanding: float = 0  # the seconds that the card gains for each second in which weights now come up


def remedies(job: Job) -> list[Remedy]:
    """Of two that gain alike, the earlier is the better."""
    offload = job.plan.placement.offload
    assert offload
    exact = [*_with_less_offloaded(job, offload), *_without_recompute(job, offload), _with_larger_steps(job)]
    return [*exact, *_with_compact_state(job.plan, offload), *_with_rounded_base(job, offload)]


def _with_less_offloaded(job: Job, offload: Offload) -> Iterator[Remedy]:
    if job.is_automatic:
        return
    stored = footprint.stored(job.plan)
    away = stored.host + stored.disk + job.other_streamed_bytes
    # How much the activations would take is not known, so they stay where they are.
    if away < job.device_room and offload.state_bits == EXACT and not offload.frozen_bits:
        gone = {(row, None): 0.0 for row in (*_LINK, Row.UPDATE, Row.DISK)}
        yield Remedy(
            words="offload no weights, gradients or state, since the card has room for them",
            flags={"offload_optimizer": False, "offload_gradients": False, "offload_parameters": False}
            | {"offload_dir": None},
            factors=gone | {(row, ACTIVATIONS): 1 for row in _LINK},
            updates_on_card=True,
        )
    if 0 < stored.disk < job.host_room:
        flag = "--offload_parameters" if offload.parameters else "--offload_optimizer"
        yield Remedy(
            words=f"{flag} without --offload_dir, since the RAM has room",
            flags={"offload_optimizer": True, "offload_dir": None},
            factors={(Row.DISK, None): 0},
        )


def _without_recompute(job: Job, offload: Offload) -> Iterator[Remedy]:
    """Offloaded activations would grow by an unknown factor."""
    if job.recompute and not offload.activations:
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


def _with_compact_state(plan: Plan, offload: Offload) -> Iterator[Remedy]:
    """In RAM, 8 bits are hardly faster than 16: their loop has more arithmetic."""
    lacks_kernel = any(spec.update.why_no_kernel or spec.update.why_exact for spec in plan.specs if spec.gradient)
    if offload.state_bits != EXACT or offload.update == "device" or lacks_kernel:
        return
    bits = 8 if any(lane.traits.state_tier is Tier.DISK for lane in plan.lanes) else 16
    compact = _planned(plan, replace(offload, state_bits=bits))
    if _state_bytes(compact) < _state_bytes(plan):
        update = _update_bytes(_planned(plan, replace(offload, state_bits=16))) / _update_bytes(plan)
        yield Remedy(
            words=f"--offload_state_bits {bits} {_ROUNDS}",
            flags={"offload_state_bits": bits},
            factors={(Row.UPDATE, STATE): update, (Row.DISK, STATE): _state_bytes(compact) / _state_bytes(plan)},
        )


def _with_rounded_base(job: Job, offload: Offload) -> Iterator[Remedy]:
    """The card's own memory is taken to be as many times faster than the link as a typical card's."""
    before, typical = footprint.streamed_bytes(job.plan), Speeds()
    for bits in rounding.BITS if before and not offload.frozen_bits else ():
        rounded = _planned(job.plan, replace(offload, frozen_bits=bits))
        if specs := [spec for lane in rounded.frozen if lane.traits.frozen_bits for spec in lane.specs]:
            after, others = footprint.streamed_bytes(rounded), job.other_streamed_bytes
            moved = sum(spec.weight_bytes for spec in specs) / 2 * rounding.OPERATOR_BYTES[bits]
            yield Remedy(
                words=f"--offload_frozen_bits {bits} {_ROUNDS}",
                flags={"offload_frozen_bits": bits},
                factors={
                    (Row.UPLOADS, WEIGHTS): (after + others) / (before + others),
                    (Row.DISK, WEIGHTS): after / before,
                },
                expanding=moved / typical.device / ((before + others) / typical.link),
            )


def _planned(plan: Plan, offload: Offload) -> Plan:
    return planner.plan(plan.specs, replace(plan.placement, offload=offload))


def _state_bytes(plan: Plan) -> int:
    return sum(lane.state_bytes for lane in plan.lanes if lane.traits.offloaded)


def _update_bytes(plan: Plan) -> float:
    return sum(durations.host_update_bytes(lane) for lane in plan.lanes if lane.traits.offloaded)
