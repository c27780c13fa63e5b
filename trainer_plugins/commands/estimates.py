"""The memory and the time that one mode takes for a job."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from trainer_plugins.commands.modes import Mode
from trainer_plugins.commands.shapes import Shape
from trainer_plugins.foundation import dtypes
from trainer_plugins.planning import footprint, rounds
from trainer_plugins.planning.activation_sizes import Activations, activations
from trainer_plugins.planning.depths import ahead
from trainer_plugins.planning.durations import Speeds, Work, step_seconds
from trainer_plugins.planning.placement import Offload, Placement
from trainer_plugins.planning.planner import Plan, plan
from trainer_plugins.planning.specs import ParamSpec

ASSUMED_LENGTH = 2048  # for the time, where none is given
_WEIGHT_FILE_BYTES = 5 * 10**9  # `from_pretrained` holds one in RAM


class Estimate(NamedTuple):
    """For one rank."""

    device: int
    host: int  # in training
    host_peak: int  # while loading, saving and resuming too
    disk: int
    seconds: float
    rounds: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Job:
    shape: Shape
    dtype: str
    ranks: int
    accumulation: int
    bucket_mb: float
    room: int | None = None  # the device's memory
    reserve: int = 0  # the part of it to leave free
    host_room: int | None = None  # this rank's share of the host's memory
    directory: str
    state_bits: int
    lora_rank: int | None
    has_reference: bool
    batch_size: int
    sequence_length: int | None
    flash: bool
    speeds: Speeds

    @cached_property
    def specs(self) -> list[ParamSpec]:
        return self.shape.specs(self.dtype, self.lora_rank)

    def offload(self, mode: Mode) -> Offload:
        return mode.offload(self.directory, self.state_bits)

    def activations(self, mode: Mode) -> Activations:
        if not (self.sequence_length and self.shape.architecture):
            return Activations(0, 0, 0, 0)
        sizes = self.batch_size, self.sequence_length, dtypes.itemsize(self.dtype)
        options = {"flash": self.flash, "recompute": mode.recompute, "offloaded": mode.activations}
        options["frozen"] = bool(self.lora_rank)
        return activations(self.shape.architecture, *sizes, **options)

    def estimate(self, mode: Mode) -> Estimate:
        offload = replace(self.offload(mode), activations=False)
        placement = mode.placement(
            offload, ranks=self.ranks, bucket_mb=self.bucket_mb, accumulates=self.accumulation > 1, room=self.room
        )
        planned, (device, host, disk), lasting = _planned(self, placement)
        saved = self.activations(mode)
        weight_bytes = self.shape.parameters * dtypes.itemsize(self.dtype)
        models = 1 + self.has_reference
        beside = self.shape.buffer_bytes * models + weight_bytes * self.has_reference
        if mode.parameters:  # buffers come up with their layer
            layers = self.shape.architecture.layers if self.shape.architecture else 1
            on_device, on_host = self.shape.buffer_bytes // layers, beside
        else:
            on_device, on_host = beside, 0
        host += on_host + saved.host
        device = max(device, lasting + self._in_passes(mode, saved, planned)) + on_device
        saving = self._saving_bytes(mode, planned)
        in_rounds = self._rounds(mode, planned, device, host + saving)
        host += in_rounds.host
        loading = min(weight_bytes, _WEIGHT_FILE_BYTES) + weight_bytes * models * mode.parameters
        flops = self.shape.token_flops * self.batch_size * (self.sequence_length or ASSUMED_LENGTH)
        work = Work(
            forward_flops=flops,
            micro_batches=self.accumulation,
            rounds=in_rounds.count,
            recompute=mode.recompute,
            activation_bytes=saved.saved * in_rounds.sends_activations,
            reference_flops=flops * self.has_reference,
            reference_bytes=weight_bytes * (self.has_reference and mode.parameters),
        )
        return Estimate(
            device=device + in_rounds.device,
            host=host,
            host_peak=max(loading, host + saving),
            disk=disk,
            seconds=step_seconds(planned, work, self.speeds),
            rounds=in_rounds.count,
        )

    def _rounds(self, mode: Mode, planned: Plan, device: int, host: int) -> rounds.Rounds:
        """`device` and `host` are the bytes with one micro-batch a round."""
        hidden = self.shape.architecture.hidden if self.shape.architecture else 0
        hidden_state = self.batch_size * (self.sequence_length or 0) * hidden * dtypes.itemsize(self.dtype)
        carried = rounds.Carried(self.activations(mode).saved, rounds.HIDDEN_STATES * hidden_state, mode.activations)
        device_room = math.inf if self.room is None else self.room - self.reserve - device
        host_room = math.inf if self.host_room is None else self.host_room - host
        return rounds.fewest(planned, self.accumulation, carried, device_room, host_room)

    def _in_passes(self, mode: Mode, saved: Activations, planned: Plan) -> int:
        """The activations at their peak, with the weights and gradients that pass through the device just then."""
        if not (saved.device and (model := self.shape.architecture)):
            return 0
        element, is_trained = dtypes.itemsize(self.dtype), not self.lora_rank
        matrices = [weight.size * element for weight in self.shape.weights if weight.takes_adapter]
        matrix, head = max(matrices), model.logits * model.hidden * element
        is_fetched = mode.parameters or mode.level == 3
        groups = footprint.group_bytes(planned)
        coming, group = ahead(groups), ahead(groups) // 2
        in_loss = head * (is_trained and not mode.activations) + (head + coming) * is_fetched
        in_layer = matrix * is_trained * (1 + (mode.gradients or is_fetched))
        if is_fetched and mode.recompute:  # the layer has all its weights at once, beside the last one's gradients
            in_layer += coming + 2 * sum(matrices) // model.layers
        elif is_fetched:  # offloaded activations peak in attention, between two products with weights
            in_layer += coming + (group if group > matrix else matrix * (not mode.activations))
        return max(saved.in_loss + in_loss, saved.in_layer + in_layer)

    def _saving_bytes(self, mode: Mode, planned: Plan) -> int:
        """The stock trainer copies the whole state to RAM and pickles it. With a flag, a tensor at a time passes."""
        if mode.ratio or mode.flatten or mode.level is not None:
            return max(spec.size for spec in self.specs if spec.gradient) * 4
        return 2 * sum(lane.state_bytes for lane in planned.lanes)


@cache
def _planned(job: Job, placement: Placement) -> tuple[Plan, footprint.Footprint, int]:
    """The ways to keep the activations share one plan."""
    planned = plan(job.specs, placement)
    return planned, footprint.peak(planned), footprint.stored(planned).device
