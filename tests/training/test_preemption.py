"""Processes that are sent SIGTERM. `tests/pairings/test_preempted_runs.py` has the places at which it may strike."""

import os
import pickle
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from paddle.distributed.launch.utils.process_context import ProcessContext

from tests import emulated_device as emu
from tests.emulated_device.ranks import child_variables
from tests.processes import forks
from tests.support import assert_close, outcome, preempted, weights
from trainer_plugins.compat.native import sigterm

TERMINATED = -signal.SIGTERM


def run(scenario, folder, ranks=1, device="cpu"):
    argv = ["-m", preempted.__name__, scenario, folder, device]
    return emu.run_ranks(ranks, argv, 180, device=device, start=forks.start)


def saved(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("on_a_thread", ["checkpoint-3"]),
        ("in_the_background", ["checkpoint-3"]),
        ("twice_in_a_save", ["checkpoint-2"]),
        ("after_an_exception", ["checkpoint-2"]),
        ("no_saves", []),
    ],
)
def test_it_dies_of_the_signal_and_leaves_a_whole_checkpoint(tmp_path, scenario, expected):
    (ended,) = run(scenario, tmp_path / "run")
    assert (ended.returncode, saved(tmp_path / "run")) == (TERMINATED, expected), ended.stderr[-3000:]
    if expected:
        flags = {"unified_checkpoint": scenario == "in_the_background"}
        (resumed := preempted.job(tmp_path / "run", **flags)).train(resume_from_checkpoint=True)
        (whole := preempted.job(tmp_path / "whole", **flags)).train()
        assert_close(weights(resumed.model), weights(whole.model), 0)


def test_a_loaders_worker_outlives_a_signal_to_the_group_but_not_the_job(tmp_path):
    (ended,) = run("group_with_workers", tmp_path)
    assert (ended.returncode, saved(tmp_path)) == (TERMINATED, ["checkpoint-1"]), ended.stderr[-3000:]
    status = Path(f"/proc/{re.search(r'workers: ([0-9]+)', ended.stdout)[1]}/status")
    assert not status.exists() or "zombie" in status.read_text()


def test_the_launchers_three_signals_are_one(tmp_path):
    command = [sys.executable, "-m", preempted.__name__, "under_the_launcher", str(tmp_path), "cpu"]
    with (tmp_path / "log").open("w") as log:
        rank = ProcessContext(command, child_variables() | {"PADDLE_LOG_DIR": str(tmp_path)}, log, log)
        rank.start()
        try:
            deadline = time.monotonic() + 180
            while rank.alive() and not (tmp_path / "begun").exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            rank.terminate()
            (tmp_path / "sent").touch()
            rank.wait(120)
        finally:
            rank.terminate(force=True)
    assert (rank.exit_code(), saved(tmp_path)) == (TERMINATED, ["checkpoint-3"]), (tmp_path / "log").read_text()[-3000:]


def test_all_ranks_save_when_one_is_signalled(tmp_path):
    ended = run("one_of_two_ranks", tmp_path, 2, "npu")
    assert [rank.returncode for rank in ended] == [TERMINATED] * 2, ended[0].stderr[-3000:]
    assert saved(tmp_path / "run") == ["checkpoint-3"]
    ended = run("one_of_two_ranks", tmp_path, 2, "npu")
    assert [rank.returncode for rank in ended] == [0, 0], ended[0].stderr[-3000:]
    for rank in range(2):
        assert_close(*(pickle.loads((tmp_path / f"{name}{rank}").read_bytes()) for name in ("resumed", "whole")), 0)


def test_paddles_handler_is_back_afterwards(tmp_path):
    found = [sigterm._exchange(None).function]
    preempted.job(tmp_path, preempted.in_step(1, lambda: found.append(sigterm._exchange(None).function))).train()
    assert found[0] == sigterm._exchange(None).function != found[1]


@pytest.mark.parametrize("is_late", [False, True])
def test_a_handler_of_the_users_stays_in_charge(tmp_path, is_late):
    heard, before = [], sigterm._exchange(None)

    def install():
        signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))

    try:
        if not is_late:
            install()
        trainer = preempted.job(tmp_path, preempted.in_step(1, install if is_late else list))
        trainer.add_callback(preempted.in_step(3, preempted.terminate))
        trainer.train()
        os.kill(os.getpid(), signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sigterm._exchange(before)
    assert (len(heard), saved(tmp_path)) == (2, ["checkpoint-6"])


def test_a_background_save_that_was_cut_short_is_passed_over(tmp_path):
    preempted.job(tmp_path, unified_checkpoint=True, save_total_limit=2).train()
    next((tmp_path / "checkpoint-6").glob("optimizer*.safetensors")).unlink()
    begun = []
    note = preempted.Calls(on_train_begin=lambda state, **_: begun.append(state.global_step))
    flags = {"unified_checkpoint": True, "unified_checkpoint_config": "async_save", "save_strategy": "no"}
    preempted.job(tmp_path, note, **flags).train(resume_from_checkpoint=True)
    assert begun == [4]


def test_a_resumed_step_adds_its_micro_batches_up_as_usual(npu, tmp_path):
    flags = {"offload_parameters": True, "gradient_accumulation_steps": 5, "max_steps": 3, "save_total_limit": 2}
    (whole := preempted.job(tmp_path, **flags)).train()
    (resumed := preempted.job(tmp_path, **flags)).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(outcome(resumed), outcome(whole), 0)
