"""Rounds of micro-batches: how many fit, what they do to a step's time, and what `--offload_auto` makes of that."""

import math
from dataclasses import replace

import pytest

from trainer_plugins.planning import footprint
from trainer_plugins.planning.durations import Speeds, Work, step_seconds
from trainer_plugins.planning.fitting import Batch, Choices, Fitting, Measurement
from trainer_plugins.planning.placement import Offload, Placement, Sharding
from trainer_plugins.planning.planner import plan
from trainer_plugins.planning.rounds import Carried, Rounds, fewest
from trainer_plugins.planning.specs import MASTER, ParamSpec, SlotSpec

LAYERS, WIDTH = 64, 4096
PARAMETERS = LAYERS * WIDTH**2
SUMS = 2 * 4 * WIDTH**2  # two layers in fp32
MOMENTS = (SlotSpec("moment1", "float32", 1), SlotSpec("moment2", "float32", 1))
ADAM = (*MOMENTS, SlotSpec(MASTER, "float32", 1))
STREAMED = Offload(parameters=True, gradients=True, activations=True)
SPEEDS = Speeds()


def planned(offload=STREAMED, sharding=None, slots=ADAM, gradient="bfloat16"):
    specs = [ParamSpec(str(n), (WIDTH, WIDTH), "bfloat16", gradient, slots, layer=n) for n in range(LAYERS)]
    return plan(specs, Placement(offload=offload, sharding=sharding))


def work(micro_batches, tokens, rounds=None):
    return Work(forward_flops=2 * tokens * PARAMETERS, micro_batches=micro_batches, rounds=rounds, recompute=True)


def busy_share(made, job):
    passes = 4 if made.lanes else 3  # frozen weights get no gradient
    return passes * job.micro_batches * job.forward_flops / SPEEDS.flops / step_seconds(made, job, SPEEDS)


@pytest.mark.parametrize(
    ("made", "job", "bound"),
    [
        (planned(), work(4, 8192, rounds=1), 1.0),
        (planned(), work(16, 1024, rounds=1), 0.95),
        (planned(slots=(SlotSpec("wide", "float32", 3),)), work(16, 1024, rounds=1), 0.80),  # as large, but not split
        (planned(slots=(), gradient=None), work(8, 512, rounds=1), 0.92),
        (planned(slots=(), gradient=None), work(8, 512), 0.15),
    ],
)
def test_busy_shares_are_those_on_paper(made, job, bound):
    assert busy_share(made, job) == pytest.approx(bound, abs=0.005)


def test_each_round_uploads_the_weights_twice():
    frozen, upload = planned(slots=(), gradient=None), 2 * PARAMETERS / SPEEDS.link
    for rounds in (1, 3, 8):
        assert step_seconds(frozen, work(8, 1, rounds), SPEEDS) == pytest.approx(2 * rounds * upload)


def test_level_3_gathers_twice_and_reduces_once_a_round():
    made, exchange = planned(None, Sharding(level=3, rank=0, ranks=4)), 2 * PARAMETERS * 3 / 4 / SPEEDS.collectives
    for rounds in (1, 3, 8):
        assert step_seconds(made, work(8, 1, rounds), SPEEDS) == pytest.approx(3 * rounds * exchange)


def test_only_the_first_round_lands_in_the_host_sums():
    speeds = Speeds(flops=math.inf, link=math.inf, host=PARAMETERS)  # so that a second is a byte for each parameter
    assert [step_seconds(planned(), work(8, 1, rounds), speeds) for rounds in (1, 2)] == [30 + 4, 30 + 4 + 12]


def test_activations_stay_on_the_device_if_they_fit():
    carried = Carried(saved=1000, staying=10, is_offloaded=False)
    assert fewest(planned(), 8, carried, SUMS + 7000, 0) == Rounds(1, False, device=SUMS + 7000)
    assert fewest(planned(), 8, carried, SUMS + 6999, 0) == Rounds(2, False, device=SUMS + 3000)
    assert fewest(planned(), 8, carried, SUMS + 999, 0) == Rounds(8, False)


def test_activations_go_to_the_host_unasked_only_if_they_are_smaller_than_the_weights():
    small = Carried(saved=1000, staying=10, is_offloaded=False)
    assert fewest(planned(), 8, small, SUMS, 8000) == Rounds(1, True, device=SUMS + 70 - 1000, host=8000)
    assert fewest(planned(), 8, small._replace(saved=2 * PARAMETERS), SUMS, math.inf).count == 8


def test_offloaded_activations_need_room_on_both_sides():
    carried = Carried(saved=1000, staying=10, is_offloaded=True)
    assert fewest(planned(), 8, carried, SUMS + 70, 7000) == Rounds(1, True, device=SUMS + 70, host=7000)
    assert fewest(planned(), 8, carried, SUMS + 69, 7000).count == 2
    assert fewest(planned(), 8, carried, SUMS + 70, 2000).count == 3


def test_weights_that_stay_on_the_device_take_no_rounds():
    assert fewest(planned(Offload(gradients=True)), 8, Carried(0, 0, False), math.inf, math.inf).count == 8


def fitting(budget):
    made, hidden_state = planned(), 2 * 1024 * WIDTH
    measured = Measurement(
        batch=Batch(1, 1024),
        others=0,
        returning=0,
        working=footprint.passing(made) + 16 * hidden_state,
        saved=8 * hidden_state,
        hidden_state=hidden_state,
        work=work(16, 1024),
        speeds=SPEEDS,
    )
    return Fitting(made, measured, budget)


CHOICES = Choices(STREAMED, Offload(), None)


def test_auto_leaves_room_for_rounds_only_if_there_can_be_any():
    tight = fitting(2 * PARAMETERS)  # the weights alone would fill it
    with_rounds, without = (tight.fastest(CHOICES, 2**40, interleaves=may) for may in (True, False))
    assert with_rounds.parameters
    assert without.parameters
    assert tight.budget - tight.need(with_rounds) >= SUMS + 15 * 4 * tight.measured.hidden_state
    assert without.ratio < with_rounds.ratio


def test_auto_streams_weights_that_would_fit_if_rounds_then_hide_the_update():
    roomy = fitting(6 * PARAMETERS)
    assert roomy.fastest(CHOICES, 2**40, interleaves=True).parameters
    assert not roomy.fastest(CHOICES, 2**40, interleaves=False).parameters


def test_auto_offloads_nothing_if_all_fits():
    assert fitting(20 * PARAMETERS).fastest(CHOICES, 2**40, interleaves=True) == replace(CHOICES.least, ratio=0)


def test_gradients_on_the_host_take_time_to_come_back_to_state_on_the_device():
    on_device, on_host = (planned(Offload(ratio=0, gradients=leave)) for leave in (False, True))
    more = step_seconds(on_host, work(4, 8192), SPEEDS) - step_seconds(on_device, work(4, 8192), SPEEDS)
    assert more == pytest.approx(4 * PARAMETERS / SPEEDS.link, rel=0.05)
