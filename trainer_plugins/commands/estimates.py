"""The memory and the time that one mode takes for a job."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trainer_plugins.commands import base_bytes
from trainer_plugins.commands.modes import Mode
from trainer_plugins.commands.shapes import Shape
from trainer_plugins.foundation import dtypes
from trainer_plugins.planning import footprint, rounds
from trainer_plugins.planning.activation_sizes import Activations, Cuts, activations, cuts, logit_bytes
from trainer_plugins.planning.depths import CACHED_SHARE, ahead
from trainer_plugins.planning.durations import Speeds, Work, step_seconds
from trainer_plugins.planning.placement import Offload, Placement
from trainer_plugins.planning.planner import Plan, plan
from trainer_plugins.planning.specs import ParamSpec

ASSUMED_LENGTH = 2048  # for the time, where none is given
_LAST_LOGITS = 0.4  # the share of a piece's bytes that is left when the output layer gets its gradient
_WEIGHT_FILE_BYTES = 5 * 10**9  # `from_pretrained` holds one in RAM, unless the matrices stay in their files
_CONVERSION_COPIES = 2  # of a tensor that is read from its file, and transposed or cast


class Estimate(NamedTuple):
    """For one rank."""

    device: int
    host: int  # in training
    host_peak: int  # while loading, saving and resuming too
    disk: int
    seconds: float
    rounds: int


class _Planned(NamedTuple):
    """A placement's plan, and the bytes that follow from it for any length of a row."""

    plan: Plan
    peak: footprint.Footprint
    lasting: int  # on the device between steps
    typical_group: int
    prefetched: int
    expanding: int
    leaving: int  # gradients on their way out, in the backward pass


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
    frozen_bits: int | None = None
    lora_rank: int | None
    has_reference: bool
    batch_size: int
    sequence_length: int | None
    flash: bool
    speeds: Speeds
    specs: list[ParamSpec]
    base: base_bytes.Base
    # The ways to keep the activations share one plan, and so do copies of the job for other lengths.
    plans: dict[Placement, _Planned] = field(default_factory=dict)

    @property
    def counts_activations(self) -> bool:
        return bool(self.sequence_length and self.shape.architecture)

    def offload(self, mode: Mode) -> Offload:
        return mode.offload(self.directory, self.state_bits, self.frozen_bits)

    def activations(self, mode: Mode, lasting: int = 0) -> Activations:
        """`lasting` is what the device holds between steps. Pieces follow the room beside it."""
        if not (self.sequence_length and (model := self.shape.architecture)):
            return Activations(0, 0, 0, 0)
        element, cut = dtypes.itemsize(self.dtype), Cuts()
        if mode.activations and self.room is not None:
            tokens, room = self.batch_size * self.sequence_length, max(0, self.room - lasting)
            cut = cuts(model, tokens, element, room, int(self.bucket_mb * 2**20), frozen=bool(self.lora_rank))
        options = {"flash": self.flash, "recompute": mode.recompute, "offloaded": mode.activations}
        options["frozen"] = bool(self.lora_rank)
        return activations(model, self.batch_size, self.sequence_length, element, cut=cut, **options)

    def estimate(self, mode: Mode) -> Estimate:
        offload = replace(self.offload(mode), activations=False)
        placement = mode.placement(
            offload, ranks=self.ranks, bucket_mb=self.bucket_mb, accumulates=self.accumulation > 1, room=self.room
        )
        own = self._planned(placement)
        planned, beside = own.plan, self._beside_the_plan(mode)
        saved = self.activations(mode, own.lasting + beside.device)
        host = own.peak.host + beside.host + saved.host
        device = max(own.peak.device, own.lasting + self._in_passes(mode, saved, own)) + beside.device
        # Weights that have stayed in their files are converted when the run begins, with all else in its place.
        converts = mode.parameters and self.shape.files.stay
        saving = max(self._saving_bytes(mode, planned), _CONVERSION_COPIES * self.base.largest * converts)
        in_rounds = self._rounds(mode, saved, planned, device, host + saving)
        host += in_rounds.host
        loaded = self.base.whole * (1 + self.has_reference) * mode.parameters
        loading = 0 if converts else min(self.base.whole, _WEIGHT_FILE_BYTES) + loaded
        tokens = self.batch_size * (self.sequence_length or ASSUMED_LENGTH)
        flops = self.shape.token_flops * tokens
        work = Work(
            forward_flops=flops,
            micro_batches=self.accumulation,
            rounds=in_rounds.count,
            recompute=mode.recompute,
            repeated_flops=self._repeated_token_flops(saved.cuts) * tokens,
            activation_bytes=saved.saved * in_rounds.sends_activations,
            reference_flops=flops * self.has_reference,
            reference_bytes=self.base.whole * (self.has_reference and mode.parameters),
            cached_bytes=CACHED_SHARE * max(0, (self.host_room or 0) - host),
        )
        return Estimate(
            device=max(device + in_rounds.device, self.base.largest),  # each tensor is first made on the device
            host=host,
            host_peak=max(loading, host + saving),
            disk=own.peak.disk + beside.disk,
            seconds=step_seconds(planned, work, self.speeds),
            rounds=in_rounds.count,
        )

    def _planned(self, placement: Placement) -> _Planned:
        if placement not in self.plans:
            planned = plan(self.specs, placement)
            (device, host, disk), originals = footprint.peak(planned), base_bytes.originals(self.shape, planned)
            if placement.directory:
                disk += originals - base_bytes.served(self.shape, planned)
            else:
                host += originals
            self.plans[placement] = _Planned(
                plan=planned,
                peak=footprint.Footprint(device, host, disk),
                lasting=footprint.stored(planned).device,
                typical_group=ahead(footprint.group_bytes(planned)) // 2,
                prefetched=footprint.prefetched(planned),
                expanding=footprint.expanding(planned),
                leaving=footprint.in_backward(planned) * (placement.level < 3),
            )
        return self.plans[placement]

    def _beside_the_plan(self, mode: Mode) -> footprint.Footprint:
        """Buffers and a reference model. Streamed buffers come up with their layer, and share one copy on the host."""
        reference = self.base.whole * self.has_reference
        if not mode.parameters:
            return footprint.Footprint(self.shape.buffer_bytes * (1 + self.has_reference) + reference, 0, 0)
        tables = self.shape.buffer_bytes // (self.shape.architecture.layers if self.shape.architecture else 1)
        if mode.disk:
            return footprint.Footprint(tables, tables, reference - self.base.served * self.has_reference)
        return footprint.Footprint(tables, tables + reference, 0)

    def _repeated_token_flops(self, cut: Cuts) -> int:
        """An MLP in pieces runs forward once more. The output layer does only in fp16: see Note [A layer in pieces]."""
        if not (model := self.shape.architecture):
            return 0
        mlps, head = 3 * model.hidden * model.inner * model.layers, model.hidden * model.logits
        return 2 * (mlps * bool(cut.layer) + head * (bool(cut.loss) and self.dtype == "float16"))

    def _rounds(self, mode: Mode, saved: Activations, planned: Plan, device: int, host: int) -> rounds.Rounds:
        """`device` and `host` are the bytes with one micro-batch a round."""
        hidden = self.shape.architecture.hidden if self.shape.architecture else 0
        hidden_state = self.batch_size * (self.sequence_length or 0) * hidden * dtypes.itemsize(self.dtype)
        carried = rounds.Carried(saved.saved, rounds.HIDDEN_STATES * hidden_state, mode.activations)
        device_room = math.inf if self.room is None else self.room - self.reserve - device
        host_room = math.inf if self.host_room is None else self.host_room - host
        return rounds.fewest(planned, self.accumulation, carried, device_room, host_room)

    def _in_passes(self, mode: Mode, saved: Activations, own: _Planned) -> int:
        """The activations at their peak, with the weights and gradients that pass through the device just then."""
        if not (saved.device and (model := self.shape.architecture)):
            return 0
        element, is_trained = dtypes.itemsize(self.dtype), not self.lora_rank
        stored = self.base.whole / self.shape.parameters  # an element, which in a quantised model is less
        matrices, layer = int(sum(self.shape.matrices) * stored), int(self.shape.layer_elements * stored)
        matrix, head = int(max(self.shape.matrices, default=0) * stored), model.logits * model.hidden * element
        is_fetched = mode.parameters or mode.level == 3
        coming, group = own.prefetched, own.typical_group
        mlp = 3 * model.hidden * model.inner * element
        if saved.cuts.layer and not mode.recompute:  # the MLP takes all its weights at once, even from several groups
            coming, group = max(coming, 2 * mlp), max(group, mlp)
        if mode.activations:  # no more can be on its way than the other layers
            coming = min(coming, matrices - matrices // model.layers)
        in_loss = head * (is_trained and not mode.activations) + (head + coming) * is_fetched
        in_layer = matrix * is_trained * (1 + (mode.gradients or is_fetched))
        if is_fetched and mode.recompute:  # the layer has all its weights at once, beside the last one's gradients
            in_layer += coming + layer * (1 + is_trained)
        elif is_fetched:  # offloaded activations peak in attention, between two products with weights
            in_layer += coming + (group if group > matrix else matrix * (not mode.activations))
        if saved.cuts.layer:  # the gradients of the MLP's pieces add up in fp32
            in_layer += mlp // element * footprint.SUM_BYTES * is_trained
        if self.shape.tied and mode.activations:  # the output layer's gradient waits for the embedding's
            in_layer += head * is_trained
        if saved.cuts.loss:
            logits = saved.cuts.loss * model.logits * logit_bytes(element)
            # A piece's gradient comes when most of its logits have gone. Weights are prefetched only when all have.
            beyond_logits = max(0, head * is_trained + max(_LAST_LOGITS * logits, coming * is_fetched) - logits)
            in_loss = head * is_fetched + head // element * footprint.SUM_BYTES * is_trained + int(beyond_logits)
        in_layer = max(in_layer, coming + own.expanding) if own.expanding else in_layer
        in_layer += own.leaving * (is_fetched and not is_trained)  # those of the adapters
        return max(saved.in_loss + in_loss, saved.in_layer + in_layer)

    def _saving_bytes(self, mode: Mode, planned: Plan) -> int:
        """The stock trainer copies the whole state to RAM and pickles it. With a flag, a tensor at a time passes."""
        if mode.ratio or mode.parameters or mode.flatten or mode.level is not None:
            return max((spec.size for spec in self.specs if spec.gradient), default=0) * 4
        return 2 * sum(lane.state_bytes for lane in planned.lanes)
