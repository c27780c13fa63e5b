"""From a timeline to what limits the job and what would help, with no device and no clock."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from trainer_plugins.planning.placement import Offload, Placement
from trainer_plugins.planning.planner import plan
from trainer_plugins.planning.remedies import Job, remedies
from trainer_plugins.planning.specs import MASTER, ParamSpec, SlotSpec, UpdateSpec
from trainer_plugins.planning.timeline import Row, Span, Timeline
from trainer_plugins.planning.verdict import Cause, Unclear, judge, words

SLOTS = tuple(SlotSpec(name, "float32", 1) for name in ("moment1", "moment2", MASTER))
TRAINED = ParamSpec("trained", (1024, 1024), dtype="bfloat16", gradient="bfloat16", slots=SLOTS, layer=0)
FROZEN = replace(TRAINED, gradient=None, slots=(), may_round=True)
STATE, STREAMED, ON_DISK = Offload(), Offload(parameters=True, gradients=True), Offload(directory="scratch")
GIB = 2**30


def changes(offload=STATE, spec=TRAINED, **fields):
    """By default, the card has room for a larger batch and for no more, and the host has none."""
    job = Job(plan([spec], Placement(offload=offload)), 4, 1, False, False, 1000, 10, 0, 0)
    return remedies(job._replace(**fields))


def step(forward, backward, update, *spans):
    """The seconds of its three phases, and spans."""
    ends = [0, forward, forward + backward, forward + backward + update]
    phases = zip(("forward", "backward", "step"), pairwise(ends), strict=True)
    return Timeline(ends[-1], [*(Span(Row.PHASE, name, *times) for name, times in phases), *(Span(*s) for s in spans)])


def computing(start, end):
    return Row.COMPUTE, "forward", start, end


def updating(start, end):
    return (Row.UPDATE, "state", start, end), (Row.PYTHON_WAITS, "update", start, end)


def by_layer(*parts):
    """For each of ten seconds: rows and names, with the part of that second in which they work."""
    return [(row, name, second + start, second + end) for second in range(10) for row, name, start, end in parts]


CARD = step(2.4, 7.2, 0.4, computing(0, 9.6), *updating(9.6, 10))
UPDATE = step(1, 2, 7, computing(0, 3), *updating(3, 10))
PYTHON = step(4, 6, 0, *by_layer(computing(0, 0.3)))
LINK = step(5, 5, 0, *by_layer((Row.UPLOADS, "weights", 0, 1), computing(0, 0.05), (Row.CARD_WAITS, "copy", 0.05, 1)))
# The kernels run for more of the update than Python waits for the disk, and yet they only keep up with it.
DISK = step(1, 1, 8, computing(0, 2), (Row.DISK, "state", 2, 10), *updating(2, 7), (Row.PYTHON_WAITS, "wait", 7, 10))


@pytest.mark.parametrize(
    ("timeline", "offered", "cause", "busy", "flags", "gain"),
    [
        (CARD, changes(recompute=True), Cause.CARD, 0.96, {"recompute": False}, 10 / 7.6),
        (UPDATE, changes(), Cause.UPDATE, 0.3, {"per_device_train_batch_size": 8}, 20 / 13),
        (UPDATE, changes(device_room=1), Cause.UPDATE, 0.3, {"gradient_accumulation_steps": 2}, 20 / 13),
        (UPDATE, changes(device_room=GIB), Cause.UPDATE, 0.3, {"offload_optimizer": False}, 10 / (3 + 7 / 15)),
        (PYTHON, changes(), Cause.PYTHON, 0.3, {"per_device_train_batch_size": 8}, 2),
        (LINK, changes(STREAMED, FROZEN), Cause.LINK, 0.05, {"offload_frozen_bits": 4}, 16 / 4.5),
        (DISK, changes(ON_DISK), Cause.DISK, 0.2, {"offload_state_bits": 8}, 10 / (2 + 5 * 20 / 28)),  # the kernels
    ],
)
def test_cause_busy_share_and_gain(timeline, offered, cause, busy, flags, gain):
    found = judge(timeline, offered)
    assert (found.cause, found.busy, found.gain) == (cause, pytest.approx(busy, 1e-3), pytest.approx(gain, 1e-3))
    assert flags.items() <= found.remedy.flags.items()


def test_without_the_disk_the_kernels_still_take_their_time():
    (in_ram,) = (one for one in changes(ON_DISK, host_room=GIB) if "offload_dir" in one.flags)
    assert judge(DISK, [in_ram]).gain == pytest.approx(10 / 7, 1e-3)
    assert in_ram.flags["offload_optimizer"]  # which --offload_dir may have been the only flag to imply


def test_what_cannot_be_rounded_lessens_the_gain():
    found = judge(LINK, changes(STREAMED, FROZEN, other_streamed_bytes=FROZEN.weight_bytes // 4))
    assert found.gain == pytest.approx((16 + 4) / (4.5 + 4), 1e-3)


def test_the_words():
    assert words(judge(UPDATE, changes())) == (
        "The limit is the host's update. The card is busy for 30% of a step of 10.00 s. "
        "For about 1.54 times the samples a second: --per_device_train_batch_size 8."
    )
    assert words(judge(CARD, changes())).endswith("No change of flags that was estimated would gain 5%.")
    assert "changes the mathematics" in words(judge(DISK, changes(ON_DISK)))


@pytest.mark.parametrize(
    ("offered", "flag"),
    [
        (changes(spec=replace(TRAINED, update=UpdateSpec(why_exact="SGD"))), "offload_state_bits"),
        (changes(Offload(update="device")), "offload_state_bits"),
        (changes(Offload(state_bits=16)), "offload_state_bits"),
        (changes(STREAMED), "offload_frozen_bits"),
        (changes(Offload(activations=True), recompute=True), "recompute"),
        (changes(device_room=GIB, is_automatic=True), "offload_optimizer"),
        (changes(ON_DISK), "offload_dir"),
    ],
)
def test_what_cannot_be_done_or_estimated_is_not_offered(offered, flag):
    assert offered
    assert not [remedy for remedy in offered if flag in remedy.flags]


def test_it_does_not_judge_what_it_has_not_seen():
    with pytest.raises(Unclear, match="only 30 ms"):
        judge(step(0.01, 0.01, 0.01), changes())
    with pytest.raises(Unclear, match="for 30% of the step"):
        judge(step(4, 6, 0, computing(0, 10), (Row.UNSEEN, "lock", 1, 4)), changes())


def test_a_row_of_the_trace_has_no_overlap_and_stays_inside_the_step():
    reads = [(Row.DISK, "a", -1, 0.5), (Row.DISK, "c", 0.25, 0.4), (Row.DISK, "b", 0.25, 9)]
    events = json.loads(json.dumps(step(1, 0, 0, *reads).chrome_trace("step 5")))["traceEvents"]
    rows = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert list(rows)[:5] == ["compute", "uploads", "downloads", "update", "disk"]
    found = [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X" and e["tid"] == rows["disk"]]
    assert found == [("a", 0, 500_000), ("b", 500_000, 500_000)]
