"""Chooses the fastest placement that fits, from what one step has shown."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer_plugins.planning import footprint, rounds
from trainer_plugins.planning.depths import ahead
from trainer_plugins.planning.durations import Speeds, Work, step_seconds
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB, Offload, Placement
from trainer_plugins.planning.planner import Plan, plan
from trainer_plugins.planning.rounds import Carried, Rounds
from trainer_plugins.planning.specs import ParamSpec

_RATIOS = [part / 200 for part in range(201)]
_LASTING_WASTE, PASSING_WASTE = 1.02, 1.25  # what the allocator reserves for each byte of such tensors
_MARGIN, _LARGEST_MARGIN = 0.05, 1 << 30
_HEADROOM = 1.15  # for longer batches, so that few of them push anything out
_AS_FAST = 1.005  # within this, the simpler placement wins: the estimate leaves out the Python that streaming takes
_BUCKETS_IN_BUDGET, _SMALLEST_BUCKET_MB = 64, 1 / 16


class Batch(NamedTuple):
    """The size of a batch, by its longest input."""

    rows: int
    length: int

    def times(self, other: "Batch") -> float:
        """The most by which its activations can exceed the other's, which is when they are all attention scores."""
        longer = self.length / other.length
        return self.rows / other.rows * max(longer, longer**2)


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """Of a step at the safest placement. Sizes are bytes on the device."""

    batch: Batch
    others: int  # lasting tensors that no plan counts
    returning: int  # buffers and frozen second models, which come back if no weights stream
    working: int  # the peak, beyond all that lasts
    saved: int  # the activations that went to the host
    hidden_state: int  # one tensor of those that pass from layer to layer
    work: Work
    speeds: Speeds


class Choices(NamedTuple):
    """What may be offloaded, and what has to be."""

    most: Offload
    least: Offload
    fixed_ratio: float | None


def default_budget(capacity: int) -> int:
    return capacity - min(int(capacity * _MARGIN), _LARGEST_MARGIN)


def bucket_mb(budget: int, weight_bytes: int) -> float:
    """A power of two that is small beside both the device and the model."""
    size = DEFAULT_BUCKET_MB
    while size > _SMALLEST_BUCKET_MB and size * 2**20 * _BUCKETS_IN_BUDGET > min(budget, weight_bytes):
        size /= 2
    return size


def smallest_ratio(fits: Callable[[float], bool]) -> float | None:
    index = bisect_left(_RATIOS, True, key=fits)
    return _RATIOS[index] if index < len(_RATIOS) else None


def _moves_less(one: Offload, other: Offload) -> bool:
    """Whether all that the one offloads, the other does too."""
    parts = ("ratio", "gradients", "parameters", "activations")
    return one != other and all(getattr(one, part) <= getattr(other, part) for part in parts)


class Fitting:
    def __init__(self, measured_plan: Plan, measured: Measurement, budget: int) -> None:
        self.measured, self.budget = measured, budget
        self._specs: Sequence[ParamSpec] = measured_plan.specs
        self._placement: Placement = measured_plan.placement
        self._passing = footprint.passing(measured_plan)  # part of `working`
        self._ahead = ahead(footprint.group_bytes(measured_plan))  # a first pass cannot fetch ahead

    def plan(self, offload: Offload) -> Plan:
        return plan(self._specs, replace(self._placement, offload=offload))

    def need(self, offload: Offload, growth: float = 1) -> int:
        """What the allocator would reserve, for a batch that is `growth` times the measured one."""
        planned, measured = self.plan(offload), self.measured
        lasting = footprint.stored(planned).device + measured.others + measured.returning * (not offload.parameters)
        passing = growth * (measured.working + measured.saved * (not offload.activations))
        passing += max(0, footprint.passing(planned) - self._passing) + self._ahead * offload.parameters
        return int(_LASTING_WASTE * lasting + PASSING_WASTE * passing)

    def fastest(self, choices: Choices, host_room: int, *, interleaves: bool) -> Offload | None:
        """The disk is used only if nothing fits without it. `interleaves` lets micro-batches share a round."""
        micro_batches = self.measured.work.micro_batches
        counts = rounds.worth_trying(micro_batches) if interleaves else [micro_batches]
        for directory in dict.fromkeys([None, choices.most.directory]):
            found: dict[Offload, Rounds] = {}
            for offload in dict.fromkeys(self._that_fit(choices, directory, counts)):
                if (left := host_room - footprint.peak(self.plan(offload)).host) >= 0:
                    one_by_one = Rounds(micro_batches, offload.activations)
                    found[offload] = self._rounds(offload, host_room=left) if interleaves else one_by_one
            seconds = {
                offload: self._seconds(offload, own)
                for offload, own in found.items()
                if not any(_moves_less(other, offload) and found[other].count <= own.count for other in found)
            }
            if seconds:
                return next(offload for offload in seconds if seconds[offload] <= _AS_FAST * min(seconds.values()))
        return None

    def _that_fit(self, choices: Choices, directory: str | None, counts: list[int]) -> Iterator[Offload]:
        """For each kind of placement and number of rounds, the one that keeps the most on the device.

        The simplest come first.
        """
        most, least = choices.most, replace(choices.least, directory=directory)
        kinds = [least, replace(least, gradients=most.gradients), replace(most, directory=directory)]
        for activations in dict.fromkeys([least.activations, most.activations]):
            for kind in dict.fromkeys(replace(kind, activations=activations) for kind in kinds):
                for count in counts if kind.parameters or self._placement.level == 3 else counts[:1]:
                    ratio = self._ratio(kind, count) if choices.fixed_ratio is None else choices.fixed_ratio
                    if ratio is not None and self.need(offload := replace(kind, ratio=ratio)) <= self.budget:
                        yield offload

    def _ratio(self, kind: Offload, count: int) -> float | None:
        """The smallest that leaves the device room to run a step in `count` rounds."""

        def fits(offload: Offload, growth: float) -> bool:
            if count == self.measured.work.micro_batches:
                return self.need(offload, growth) <= self.budget
            return self._rounds(offload, growth).count <= count

        def smallest(growth: float) -> float | None:
            return smallest_ratio(lambda ratio: fits(replace(kind, ratio=ratio), growth))

        ratio = smallest(1)
        return ratio and (smallest(_HEADROOM) or 1.0)

    def _rounds(self, offload: Offload, growth: float = 1, host_room: float = math.inf) -> Rounds:
        measured, safest = self.measured, self._placement.offload
        staying = rounds.HIDDEN_STATES * measured.hidden_state
        if not (safest and safest.activations):  # they cannot leave the device, and were measured as part of the peak
            staying = max(staying, measured.working - self._passing)
        carried = Carried(int(growth * measured.saved), int(growth * staying), offload.activations)
        device_room = (self.budget - self.need(offload, growth)) / PASSING_WASTE
        return rounds.fewest(self.plan(offload), measured.work.micro_batches, carried, device_room, host_room)

    def _seconds(self, offload: Offload, own: Rounds) -> float:
        sent = self.measured.saved * own.sends_activations
        work = replace(self.measured.work, rounds=own.count, activation_bytes=sent)
        return step_seconds(self.plan(offload), work, self.measured.speeds)
