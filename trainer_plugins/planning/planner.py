"""The one planner: from the parameters' shapes and a placement to lanes and their layouts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

from trainer_plugins.foundation import dtypes
from trainer_plugins.planning import compact, rounding
from trainer_plugins.planning.depths import PIPELINE_BUCKETS, PIPELINE_ELEMENTS
from trainer_plugins.planning.layout import Layout
from trainer_plugins.planning.placement import Placement
from trainer_plugins.planning.specs import SPARSE, ParamSpec, SlotSpec

_ADAPTER_SHARE = 0.1
_STAGED_BUCKETS = 1.25  # the state of one bucket, of which three are on the device with the operator's temporaries


class Tier(Enum):
    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


class Traits(NamedTuple):
    """What the parameters of one lane have in common."""

    dtype: str
    level: int  # of sharding
    gradient: str | None = None  # a type, or SPARSE. A lane of frozen weights has none
    host_sum: str | None = None  # the type in which gradients add up on the host, if they are offloaded
    main_grad: bool = False
    slots: tuple[SlotSpec, ...] = ()
    state_tier: Tier = Tier.DEVICE
    why_whole: str | None = None
    split_axes: tuple[str, ...] = ()
    weights_tier: Tier = Tier.DEVICE
    state_bits: int = compact.EXACT
    frozen_bits: int | None = None  # with them, `weights_tier` is where the codes are
    is_paged: bool = False  # whether the weights are on the device, whole, and can give way

    @property
    def visits(self) -> bool:
        """Whether the weights are the host's, and are on the device only while their layers run."""
        return self.streamed or self.frozen_bits is not None

    @property
    def streamed(self) -> bool:
        return self.weights_tier is not Tier.DEVICE

    @property
    def offloaded(self) -> bool:
        return self.state_tier is not Tier.DEVICE


@dataclass(eq=False, frozen=True, kw_only=True)
class LanePlan:
    traits: Traits
    specs: list[ParamSpec]  # in the order of the layout
    numbers: list[int]  # their positions among those that `plan` was given
    layout: Layout
    host_update: bool  # whether a host kernel updates it
    flat: bool  # whether its weights and gradients are joined in blocks
    stored_slots: list[SlotSpec]  # the large slots of its state, as they are kept

    @property
    def weight_bytes(self) -> int:
        """As they are kept and cross the link, for all ranks together."""
        return sum(rounding.stored_bytes(spec.size, spec.dtype, self.traits.frozen_bits) for spec in self.specs)

    @property
    def state_bytes(self) -> int:
        each = sum(slot.element_bytes for slot in self.stored_slots)
        return sum(spec.size for spec in self.specs) * each // self.layout.ranks

    @property
    def scale_bytes(self) -> int:
        """Of 8-bit moments. They stay in RAM."""
        moments = sum(slot.dtype == "uint8" for slot in self.stored_slots) * (self.traits.state_bits == 8)
        return self.layout.size // self.layout.ranks // compact.GROUP * compact.SCALE_BYTES * moments


@dataclass(eq=False, frozen=True)
class Plan:
    placement: Placement
    specs: Sequence[ParamSpec]
    lanes: list[LanePlan]  # of the parameters that are updated
    frozen: list[LanePlan]  # of the others, where they do not simply stay on the device


def plan(specs: Sequence[ParamSpec], placement: Placement) -> Plan:
    """Sorts the parameters into lanes, and decides where each lives and what updates it.

    Raises:
        ValueError: The placement asks for a host update that does not exist.
    """
    offloaded = _to_offload(specs, placement)
    movable = _movable(specs, placement)
    streamed = movable & offloaded if placement.offloads_parameters else set()
    paged = {n for n in movable - streamed if placement.pages_weights and _level(specs[n], placement) < 3}
    alike: dict[Traits, list[int]] = defaultdict(list)
    for number, spec in enumerate(specs):
        weights_tier = _tier(placement, offloaded=number in streamed)
        if spec.gradient is not None:
            traits = _traits(spec, placement, weights_tier, offloaded=number in offloaded)
            alike[traits._replace(is_paged=number in paged)].append(number)
        elif bits := _frozen_bits(spec, placement):  # they are too small to be worth sharding
            tier = _tier(placement, offloaded=number in offloaded)
            alike[Traits(spec.dtype, level=0, weights_tier=tier, frozen_bits=bits)].append(number)
        # Frozen vectors stay whole: they are small, and a forward pass may write them, as batch norm does.
        elif _level(spec, placement) == 3 and len(spec.shape) > 1:
            alike[Traits(spec.dtype, level=3, weights_tier=weights_tier)].append(number)
        elif number in streamed or number in paged:
            alike[Traits(spec.dtype, level=0, weights_tier=weights_tier, is_paged=number in paged)].append(number)
    # Lanes that stay on the device come first, so that their kernels run while the host works on the others.
    order = sorted(alike, key=lambda traits: (traits.streamed, traits.offloaded))
    lanes = [_lane(traits, alike[traits], specs, placement) for traits in order]
    trained = [lane for lane in lanes if lane.traits.gradient]
    return Plan(placement, specs, trained, [lane for lane in lanes if not lane.traits.gradient])


def _to_offload(specs: Sequence[ParamSpec], placement: Placement) -> set[int]:
    if placement.offload is None or not placement.offload.parameters:
        return _state_to_offload(specs, placement.offload.ratio) if placement.offload else set()
    # What stays is trained weights before frozen ones, and the first layers, whose pass then hides the others' update.
    movable = [number for number, spec in enumerate(specs) if spec.may_offload]
    movable.sort(key=lambda number: (specs[number].gradient is None, specs[number].layer or 0))
    sizes = [_training_bytes(specs[number], placement) for number in movable]
    room = (1 - placement.offload.ratio) * sum(sizes)
    return {number for number, total in zip(movable, accumulate(sizes), strict=True) if total > room}


def _training_bytes(spec: ParamSpec, placement: Placement) -> int:
    bits = _frozen_bits(spec, placement)
    return rounding.stored_bytes(spec.size, spec.dtype, bits) if bits else spec.training_bytes


def _frozen_bits(spec: ParamSpec, placement: Placement) -> int | None:
    return placement.frozen_bits if spec.may_round and spec.gradient is None and not spec.viewed else None


def _movable(specs: Sequence[ParamSpec], placement: Placement) -> set[int]:
    """The weights that may leave the device. Vectors stay, and so do small adapters on a frozen base."""
    if not (placement.fetches_weights and placement.has_device):
        return set()
    has_adapters = sum(s.size for s in specs if s.gradient) <= _ADAPTER_SHARE * sum(spec.size for spec in specs)

    def streams(spec: ParamSpec) -> bool:
        is_adapter = has_adapters and spec.gradient is not None and spec.weight_bytes < placement.bucket_bytes
        can_leave = spec.layer is not None and spec.gradient != SPARSE and not spec.viewed
        return len(spec.shape) > 1 and can_leave and not is_adapter

    return {number for number, spec in enumerate(specs) if spec.may_offload and streams(spec)}


def _tier(placement: Placement, *, offloaded: bool) -> Tier:
    return Tier.DEVICE if not offloaded else Tier.DISK if placement.directory else Tier.HOST


def _state_to_offload(specs: Sequence[ParamSpec], ratio: float) -> set[int]:
    """Whole parameters whose state comes closest to `ratio` of the bytes: the largest that fit first."""
    sizes = {number: spec.state_bytes for number, spec in enumerate(specs) if spec.gradient and spec.may_offload}
    room, chosen = ratio * sum(sizes.values()), set()
    for number in sorted(sizes, key=lambda number: -sizes[number]) if ratio else ():
        if sizes[number] <= room:
            room -= sizes[number]
            chosen.add(number)
    return chosen


def _level(spec: ParamSpec, placement: Placement) -> int:
    if spec.viewed or not spec.may_shard:
        return 0
    # No layer would gather a parameter that is not the model's, such as one of the loss.
    return min(placement.level, 2) if spec.layer is None else placement.level


def _traits(spec: ParamSpec, placement: Placement, weights_tier: Tier, *, offloaded: bool) -> Traits:
    leaves = placement.offloads_gradients and (offloaded or not placement.offloads_parameters)
    sum_dtype = "float32" if placement.accumulates and spec.gradient in dtypes.HALF else spec.gradient
    return Traits(
        dtype=spec.dtype,
        level=_level(spec, placement),
        gradient=spec.gradient,
        host_sum=sum_dtype if leaves and spec.gradient != SPARSE else None,
        main_grad=spec.main_grad,
        slots=spec.slots,
        state_tier=_tier(placement, offloaded=offloaded),
        weights_tier=weights_tier,
        state_bits=_state_bits(spec, placement) if offloaded else compact.EXACT,
        why_whole=spec.update.why_whole,
        split_axes=spec.split_axes,
    )


def _state_bits(spec: ParamSpec, placement: Placement) -> int:
    bits = placement.offload.state_bits if placement.offload else compact.EXACT
    if bits == compact.EXACT or spec.gradient == SPARSE:
        return compact.EXACT
    if missing := spec.update.why_no_kernel or spec.update.why_exact:
        raise ValueError(
            f"--offload_state_bits {bits} has no kernel for {missing}. Use Adam or AdamW with float32 state, or "
            "--offload_state_bits 32."
        )
    return bits if compact.is_worth_it(spec) else compact.EXACT


def _lane(traits: Traits, numbers: list[int], everyone: Sequence[ParamSpec], placement: Placement) -> LanePlan:
    # Weights that are fetched lie in the order of the forward pass, and no block of theirs spans two of the model's.
    # Elsewhere, parameters that the optimizer treats alike are neighbours, and share its calls.
    is_fetched = traits.level == 3 or traits.streamed or traits.is_paged
    by_layer = {number: (everyone[number].block, everyone[number].layer or 0) for number in numbers}
    numbers = sorted(numbers, key=lambda number: by_layer[number] if is_fetched else everyone[number].treatment)
    specs = [everyone[number] for number in numbers]
    host_update = _uses_kernel(traits, specs, placement)
    sharding = placement.sharding if traits.level else None
    layout = Layout(
        [spec.size for spec in specs],
        _capacity(traits, specs, placement, host_update=host_update),
        split=traits.why_whole is None,
        rank=sharding.rank if sharding else 0,
        ranks=sharding.ranks if sharding else 1,
        # A viewed parameter has a block to itself, which is then its own memory.
        owners=[-1 - n if spec.viewed else spec.block * is_fetched for n, spec in enumerate(specs)],
    )
    # What stays on the device beside streamed weights is many small tensors, which would take a copy each.
    are_leftovers = placement.offloads_parameters and placement.has_device and traits.offloaded and not traits.streamed
    is_joined = placement.flatten or placement.sharding is not None or placement.pages_gradients or are_leftovers
    flat = is_joined and traits.gradient != SPARSE
    # Flat and sharded weights are laid out anew when training ends, and the state outlasts that.
    shares_weights = traits.level < 3 if traits.streamed else not (placement.has_device or flat)
    large = [slot for slot in traits.slots if slot.width]
    stored = compact.stored_slots(large, traits.dtype, traits.state_bits, shares_weights=shares_weights)
    return LanePlan(
        traits=traits,
        specs=specs,
        numbers=numbers,
        layout=layout,
        host_update=host_update,
        flat=flat,
        stored_slots=stored,
    )


def _uses_kernel(traits: Traits, specs: list[ParamSpec], placement: Placement) -> bool:
    wanted = placement.offload.update if placement.offload else "auto"
    if wanted == "device" or traits.gradient in (None, SPARSE) or (placement.has_device and not traits.offloaded):
        return False
    missing = next((spec.update.why_no_kernel for spec in specs if spec.update.why_no_kernel), None)
    if missing and wanted == "host":
        raise ValueError(
            f"--offload_update host has no kernel for {missing}. "
            "Use --offload_update device, which works with every optimizer."
        )
    return not missing


def _capacity(traits: Traits, specs: list[ParamSpec], placement: Placement, *, host_update: bool) -> int:
    """The elements of a bucket: no column of it, in fp32 or wider, is larger than the bucket size."""
    widths = [slot.element_bytes for slot in traits.slots]
    cost: float = max(4, dtypes.itemsize(traits.dtype), *widths)
    if not host_update:
        cost = max(cost, (sum(widths) * traits.offloaded + 4 * bool(traits.host_sum)) / _STAGED_BUCKETS)
    capacity = max(1, int(placement.bucket_bytes / cost))
    if not (host_update and traits.offloaded):
        return capacity
    if traits.state_tier is Tier.DISK:
        return min(capacity, PIPELINE_ELEMENTS)
    return min(capacity, max(PIPELINE_ELEMENTS, sum(spec.size for spec in specs) // PIPELINE_BUCKETS))
