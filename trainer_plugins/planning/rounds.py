"""In how many rounds the micro-batches of a step run, and the memory that this takes.

The micro-batches of a round go through each layer together, so weights that are streamed or gathered come up once for
all of them. In return, each has to keep its activations meanwhile. A run takes as few rounds as there is room for.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from trainer_plugins.planning import footprint
from trainer_plugins.planning.planner import Plan

HIDDEN_STATES = 4  # that a micro-batch has on the device between two layers, if its activations are on the host


class Carried(NamedTuple):
    """The bytes that a micro-batch holds while it waits between two layers."""

    saved: int  # for its backward pass, by the end of the forward pass
    staying: int  # on the device, even if those go to the host
    is_offloaded: bool  # whether the placement sends the saved ones to the host


@dataclass(frozen=True)
class Rounds:
    count: int
    sends_activations: bool  # to the host
    device: int = 0  # bytes at the peak, beyond those of one micro-batch a round
    host: int = 0


def fewest(plan: Plan, micro_batches: int, carried: Carried, device_room: float, host_room: float) -> Rounds:
    """The rooms are the bytes that one micro-batch a round leaves free."""
    one_by_one = Rounds(micro_batches, carried.is_offloaded)
    fetched = sum(footprint.group_bytes(plan)) if micro_batches > 1 and device_room >= 0 else 0
    if not fetched:
        return one_by_one
    sums = footprint.round_sums(plan)
    # Unasked, a run sends activations down only if that moves fewer bytes than another round's weights would.
    may_send = carried.is_offloaded or carried.saved < footprint.streamed_bytes(plan)
    for count in range(1, micro_batches):
        others = math.ceil(micro_batches / count) - 1
        kept = sums + others * max(carried.saved, carried.staying)
        if not carried.is_offloaded and kept <= device_room:
            return Rounds(count, sends_activations=False, device=kept)
        own = carried.saved * (not carried.is_offloaded)  # those of the first micro-batch change sides too
        device, host = max(0, sums + others * carried.staying - own), others * carried.saved + own
        if may_send and device <= device_room and host <= host_room:
            return Rounds(count, sends_activations=True, device=device, host=host)
    return one_by_one


def worth_trying(micro_batches: int) -> list[int]:
    """The numbers of rounds to leave room for, the most first: 12, 8, 4, 2 and 1 for 12 micro-batches."""
    return [micro_batches, *(2**power for power in reversed(range((micro_batches - 1).bit_length())))]
