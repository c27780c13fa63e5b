"""What `--offload_auto` keeps on the device gives way to any need, and the result does not show it."""

import json
import threading
import tracemalloc
from functools import partial

import paddle
import pytest

from tests import emulated_device as emu
from tests.processes.jobs import Job, alone
from tests.support import Calls, assert_as_one_rank, assert_close, leftovers, outcome, parameter_count, weights
from tests.support.jumps import MIB, PLACES, Jumps, jumping
from tests.support.models import lamb
from trainer_plugins.compat.paddle import devices
from trainer_plugins.training.run import run_of

LEAST = 3 * MIB  # what the job takes with everything offloaded
FIXED = {"offload_parameters": True, "offload_activations": True}


def capped(size):
    return emu.capped(emu.release_cache() + size * MIB)


def within(cap, jumps, folder, **job):
    with capped(cap):
        return outcome(jumping(folder, jumps, **job)), jumps.events


def run(folder, cap, jumps=None, **job):
    """The choice follows the device's capacity, so each run has a device to itself."""
    return alone(partial(within, cap, jumps or Jumps({}), **job), folder)


def with_and_without(folder, jumps, cap, **job):
    """The two runs have to be equal bit for bit, and their callbacks to hear the same."""
    calm = run(folder / "calm", cap, offload_auto=True, **job)
    found = run(folder / "jumps", cap, jumps, offload_auto=True, **job)
    assert found[1] == calm[1]
    assert_close(found[0], calm[0], 0)
    return found[0]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    paddle.set_device("npu")
    return outcome(jumping(tmp_path_factory.mktemp("stock"), Jumps({})))


def test_a_jump_at_every_place_that_fixed_flags_just_survive(stock, tmp_path):
    moments = [(1 + 2 * (number % 2), place) for number, place in enumerate(PLACES) if place != "held"]
    size = 20 * MIB - LEAST
    run(tmp_path / "fixed", 20, Jumps({(1, "backward"): size}), **FIXED)
    with pytest.raises(AssertionError, match="MemoryError"):
        run(tmp_path / "less", 20, Jumps({(1, "backward"): size}), offload_parameters=True, offload_ratio=0.75)
    assert_close(with_and_without(tmp_path, Jumps(dict.fromkeys([*moments, (2, "held")], size)), 20), stock)


JOBS = [
    (5, {}),
    (9, {"dtype": "bfloat16", "recompute": True}),
    (12, {"gradient_accumulation_steps": 3}),
    (8, {"dtype": "bfloat16", "gradient_accumulation_steps": 3, "recompute": True}),
    (16, {"fp16": True}),
    (24, {"optimizer": lamb}),
    (7, {"lora": True}),
    (5, {"lora": True, "dtype": "bfloat16", "offload_frozen_bits": 8}),
    (10, {"dtype": "bfloat16", "offload_state_bits": 8}),
]


@pytest.mark.parametrize("seed", range(len(JOBS)))
def test_seeded_jumps_under_many_caps(tmp_path, seed):
    cap, job = JOBS[seed]
    with_and_without(tmp_path, Jumps.seeded(seed, cap * MIB - LEAST), cap, **job)


def test_the_room_is_taken_back_and_a_warning_spares_the_failure(gapless_device, tmp_path):
    def note(**_):
        counters = emu.counters()
        steps.append((counters["h2d_bytes"] + counters["d2h_bytes"], counters["failed_allocations"]))
        emu.reset_counters()

    steps, job = [], {"evaluation_strategy": "no", "save_strategy": "no", "callbacks": [Calls(on_step_end=note)]}
    with capped(20):
        jumping(tmp_path, Jumps({(2, "backward"): 16 * MIB}), offload_auto=True, **job)
    assert steps[2][0] > 8 * MIB
    assert steps[4][0] < MIB / 64
    assert not any(failed for _, failed in steps[1:])


def test_memory_that_another_process_takes_and_another_thread_needs(stock, gapless_device, tmp_path):
    def squeeze(state, **_):
        if state.global_step == 2:
            with emu.capped(devices.reserved_bytes()):
                thread = threading.Thread(target=lambda: taken.append(paddle.empty([8 * MIB], "uint8").shape))
                thread.start()
                thread.join()

    taken = []
    with capped(40):
        trainer = jumping(tmp_path, Jumps({}), offload_auto=True, callbacks=[Calls(on_step_end=squeeze)])
    assert taken == [[8 * MIB]]
    assert_close(outcome(trainer), stock)


def around_a_jump_after_training(folder):
    with capped(10):
        trainer = jumping(folder, Jumps({}), offload_auto=True)
        before = outcome(trainer), trainer.evaluate()["eval_loss"]
        paddle.empty([9 * MIB], "uint8")
        return before, (outcome(trainer), trainer.evaluate()["eval_loss"])


def test_after_training_the_model_and_the_state_still_give_way(tmp_path):
    before, after = alone(around_a_jump_after_training, tmp_path / "job")
    assert after[1] == before[1]
    assert_close(after[0], before[0], 0)


def test_a_need_past_the_card_is_still_an_error_and_paddles_peak_stays(gapless_device, tmp_path):
    with capped(20):
        paddle.empty([19 * MIB], "uint8")
        peak = emu.peak_bytes()
        with pytest.raises(MemoryError, match="The device is out of memory"):
            jumping(tmp_path, Jumps({(2, "forward"): 21 * MIB}), offload_auto=True, gradient_accumulation_steps=2)
    assert emu.peak_bytes() >= peak


@pytest.mark.parametrize(
    ("cap", "step", "job"),
    [(9, 1, {"dtype": "bfloat16"}), (8, 3, {"gradient_accumulation_steps": 4})],
    ids=str,
)
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, cap, step, job):
    """The uninterrupted one does not save, as when a signal asks for the checkpoint."""
    auto = partial(run, cap=cap, offload_auto=True, **job)
    expected, _ = auto(tmp_path / "whole", save_strategy="no")
    auto(tmp_path / "first", save_steps=step)
    checkpoint = tmp_path / f"first/alone/checkpoint-{step}"
    assert_close(auto(tmp_path / "again", save_strategy="no", resume=checkpoint)[0], expected, 0)


def test_on_another_card_a_resumed_run_chooses_anew(stock, gapless_device, tmp_path):
    with capped(40):
        jumping(tmp_path, Jumps({}), offload_auto=True)
    state = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())
    assert state["trial_params"]["offload_auto"]["offload"]["ratio"] == 0
    seen = []
    watch = Calls(on_optimizer_begin=lambda optimizer, **_: seen.append(run_of(optimizer).placement.offload.ratio))
    with capped(6):
        trainer = jumping(tmp_path, Jumps({}), offload_auto=True, resume=tmp_path / "checkpoint-2", callbacks=[watch])
        assert_close(outcome(trainer), stock)
    assert 0 < seen[-1] <= seen[0] == 1


def host_peak_of_the_move(folder, **flags):
    """Bytes a parameter, beyond what the host holds before it. Trained weights then go to the device."""

    def before(state, **_):
        if state.global_step == 1:
            tracemalloc.start()

    def after(state, model, optimizer, **_):
        if state.global_step == 1:
            assert not run_of(optimizer).placement.offloads_parameters
            found.append(tracemalloc.get_traced_memory()[1] / parameter_count(model))
            tracemalloc.stop()

    found, job = [], {"evaluation_strategy": "no", "save_strategy": "no", "max_steps": 2, "offload_auto": True}
    jumping(folder, Jumps({}), "bfloat16", callbacks=[Calls(on_step_end=before, on_step_begin=after)], **job, **flags)
    return found[0]


def test_a_move_never_has_compact_state_whole(npu, tmp_path):
    """The new store takes 5 bytes a parameter, and the state in fp32 would take 12 more."""
    assert host_peak_of_the_move(tmp_path, offload_state_bits=8) < 9


def on_ranks(level, folder):
    """Only one rank has the jumps."""
    moments = [(1, "forward"), (2, "held"), (3, "backward"), (3, "on_save")] * paddle.distributed.get_rank()
    flags = {"offload_auto": True, "auto_dp": True, "auto_dp_sharding_level": level}
    _fillers = leftovers.fill_gaps()
    with capped(16):
        return weights(jumping(folder, Jumps(dict.fromkeys(moments, 10 * MIB)), **flags).model)


def scenarios(ranks, device):
    move = partial(host_peak_of_the_move, auto_dp=True, auto_dp_sharding_level=1)
    return {"move": move} | {f"level {level}": partial(on_ranks, level) for level in range(4)}


def test_on_ranks_each_gives_way_by_itself(npu, tmp_path):
    job = Job("tests.callbacks.test_giving_way", 2, "npu", tmp_path, timeout=300)
    expected = weights(jumping(tmp_path, Jumps({}), gradient_accumulation_steps=2).model)
    for level in range(4):
        assert_as_one_rank(job[f"level {level}"], expected)
    assert max(job["move"]) < 4  # the whole state is 12 bytes a parameter
