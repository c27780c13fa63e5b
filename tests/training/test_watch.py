"""The watched step: its line in the log, its trace, and what it leaves behind."""

import json
import logging
import threading
from concurrent.futures import wait

import paddle
import pytest
from paddlenlp.trainer import Trainer as StockTrainer

from tests import emulated_device as emu
from tests.processes.jobs import Job
from tests.support import Calls, assert_close, make_trainer, outcome, train
from tests.support.streaming import STREAMED
from trainer_plugins import OffloadCallback
from trainer_plugins.compat.paddle import devices
from trainer_plugins.kernels import threads
from trainer_plugins.memory.link import Link, Transfer
from trainer_plugins.planning.timeline import Row
from trainer_plugins.training import card_sampler
from trainer_plugins.training.recording import Recording

pytestmark = pytest.mark.usefixtures("npu")


def hooks():
    return [threads.run, devices.stage, Link.upload, Transfer.precede_compute, paddle.Tensor.item]


def lines(caplog):
    return [line for line in caplog.messages if line.startswith(("The limit is", "What limits the job"))]


def read(path):
    """The title, and the names of each row's spans."""
    events, rows = json.loads(path.read_text())["traceEvents"], {}
    for event in events:
        if event["ph"] == "X":
            rows.setdefault(event["cat"], set()).add(event["name"])
    return events[0]["args"]["name"], rows


@pytest.fixture(autouse=True)
def _info(caplog):
    caplog.set_level(logging.INFO, "trainer_plugins")


@pytest.mark.parametrize("flags", [{"offload_optimizer": True}, STREAMED | {"gradient_accumulation_steps": 2}])
def test_only_the_fifth_step_is_watched_and_the_result_is_stock_s(tmp_path, caplog, lazy_device, flags):
    plain, watched = hooks(), []
    probe = Calls(on_optimizer_end=lambda **_: watched.append(hooks() != plain))
    found = outcome(train(tmp_path, max_steps=6, callbacks=[probe], **flags))
    assert watched == [False] * 4 + [True, False]
    assert len(lines(caplog)) == 1
    assert ("layer by layer" in caplog.text) == ("offload_parameters" in flags)
    assert not [thread for thread in threading.enumerate() if "sampler" in thread.name]
    same = {"gradient_accumulation_steps": flags.get("gradient_accumulation_steps", 1), "max_steps": 6}
    assert_close(found, outcome(train(tmp_path, trainer_class=StockTrainer, **same)))


def test_auto_is_watched_once_it_has_chosen(tmp_path, caplog):
    train(tmp_path, max_steps=7, offload_auto=True, offload_trace=str(tmp_path / "step.json"))
    title, rows = read(tmp_path / "step.json")
    assert title == "step 6"
    assert not rows.keys() & {"uploads", "downloads", "update"}  # it all fits
    assert len(lines(caplog)) == 1


def test_the_trace_has_every_row(tmp_path):
    def slow_down(state, **_):
        if state.global_step == 1:
            timed.__enter__()

    path, timed = tmp_path / "new" / "step.json", emu.timed(products=2e5, link_speed=1e6, collectives=1e6)
    callbacks = [OffloadCallback(gradients=True, directory=tmp_path, trace=path), Calls(on_step_begin=slow_down)]
    try:
        train(tmp_path, max_steps=2, callbacks=callbacks, offload_parameters=True)
    finally:
        timed.__exit__(None, None, None)
    title, rows = read(path)
    assert title == "step 2"
    assert rows["compute"] >= {"forward", "backward"}
    assert "weights" in rows["uploads"] and "gradients" in rows["downloads"]
    assert "state" in rows["update"] & rows["disk"]


@pytest.mark.parametrize("device", ["npu", "cpu"])
def test_a_job_that_stops_early_leaves_its_last_step(tmp_path, caplog, device):
    def stop(state, control, **_):
        control.should_training_stop = state.global_step == 2

    paddle.set_device(device)
    path = tmp_path / "step.json"
    train(tmp_path, offload_optimizer=True, offload_trace=str(path), callbacks=[Calls(on_step_end=stop)])
    assert read(path)[0] == "step 2" and "state" in read(path)[1]["update"]
    assert f"step 2 is in {path}" in caplog.text
    assert not lines(caplog)


def test_a_trace_that_cannot_be_made_stops_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    probe = Calls(on_step_begin=lambda **_: pytest.fail("a step has begun"))
    for path in (tmp_path, tmp_path / "file" / "step.json", ""):
        with pytest.raises(OSError, match="--offload_trace cannot write"):
            train(tmp_path, offload_optimizer=True, offload_trace=str(path), callbacks=[probe])
    with pytest.raises(ValueError, match="--offload_trace has no effect without --offload_optimizer"):
        train(tmp_path, offload_trace=str(tmp_path / "step.json"), callbacks=[probe])


def test_an_exception_that_no_event_tells_of_ends_the_watch(tmp_path, caplog, monkeypatch):
    def fail(state, **_):
        if state.global_step == 4 and len(samplers) == 1:
            raise KeyError

    samplers, plain, sample = [], hooks(), card_sampler.CardSampler._sample
    monkeypatch.setattr(card_sampler.CardSampler, "_sample", lambda own: (samplers.append(own), sample(own)))
    callbacks = [Calls(on_optimizer_end=fail)]
    trainer = make_trainer(
        tmp_path, callbacks=callbacks, trainer_class=StockTrainer, offload_optimizer=True, max_steps=5
    )
    with pytest.raises(KeyError):
        trainer.train()
    assert wait([samplers[0].job], timeout=30).done
    samplers[0].finish()
    assert hooks() == plain
    trainer.train()
    assert len(lines(caplog)) == 1 and hooks() == plain


def test_a_device_that_does_not_answer_still_trains(tmp_path, caplog, monkeypatch):
    def refuse(_):
        raise RuntimeError("query_stream is not implemented")

    monkeypatch.setattr(paddle.device.Stream, "query", refuse)
    plain = hooks()
    assert train(tmp_path, offload_optimizer=True, max_steps=6).state.global_step == 6
    assert "cannot be watched" in caplog.text and not lines(caplog)
    assert hooks() == plain


def test_kernels_behind_a_copy_are_not_taken_for_work():
    link, target, source = Link(1 << 20), paddle.zeros([1000]), devices.host_zeros(1000, "float32")
    with emu.timed(products=1e9, link_speed=2e4, collectives=1e9):
        recording = Recording(link, lambda: True)
        link.upload([(target, source)], link.mark()).precede_compute()
        emu.keep_busy(0.2)
        target[0].item()
        timeline = recording.finish()
    upload, stall, work = (timeline.row(row)[-1] for row in (Row.UPLOADS, Row.CARD_WAITS, Row.COMPUTE))
    assert upload.start < stall.end <= work.start


def scenarios(ranks, device):
    def traces(folder):
        flags = {"auto_dp": True, "offload_optimizer": True, "offload_trace": str(folder / "step.json")}
        return train(folder, max_steps=5, **flags).state.global_step

    return {"traces": traces}


def test_each_rank_has_its_own_trace(tmp_path):
    assert Job(__name__, 2, "npu", tmp_path, timeout=120)["traces"] == [5, 5]
    found = {path.name: read(path)[0] for path in (tmp_path / "traces").glob("step*")}
    assert found == {"step.rank0.json": "step 5", "step.rank1.json": "step 5"}
