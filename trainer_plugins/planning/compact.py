"""What compact optimizer state stores in place of the optimizer's own slots. `kernels/codes.py` has the codes."""

from collections.abc import Sequence

from trainer_plugins.planning.specs import MASTER, ParamSpec, SlotSpec

EXACT, BITS = 32, (32, 16, 8)
GROUP = 64  # elements of an 8-bit moment that share a scale
SCALE_BYTES = 2
UPPER = "upper_half"  # of a master weight, where the bfloat16 weight itself cannot serve
_SMALLEST = 4096


def is_worth_it(spec: ParamSpec) -> bool:
    return len(spec.shape) > 1 and spec.size >= _SMALLEST


def scales_of(name: str) -> str:
    return f"{name} scales"


def stored_slots(slots: Sequence[SlotSpec], dtype: str, bits: int, *, shares_weights: bool) -> list[SlotSpec]:
    """For the large `slots` of parameters of `dtype`."""
    if bits == EXACT:
        return list(slots)
    found = [SlotSpec(slot.name, "bfloat16" if bits == 16 else "uint8", 1) for slot in slots if slot.name != MASTER]
    masters = [slot for slot in slots if slot.name == MASTER]
    if not masters or dtype != "bfloat16":
        return found + masters
    return [*found, SlotSpec(MASTER, f"int{bits}", 1), *[SlotSpec(UPPER, dtype, 1)] * (not shares_weights)]
