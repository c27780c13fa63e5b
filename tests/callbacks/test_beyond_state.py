"""Gradients on the host, state on disk, a share of the state, and the step's own figures."""

import os
import shutil
import subprocess
import sys
import threading
from functools import partial

import paddle
import psutil
import pytest
from paddlenlp.trainer import Trainer as StockTrainer
from paddlenlp.trainer import TrainerCallback

from tests import emulated_device as emu
from tests.support import (
    SMALL,
    Calls,
    assert_close,
    llama,
    loops,
    make_trainer,
    models,
    outcome,
    partly_frozen,
    train,
    weights,
)
from tests.support.optimizers import BUCKET, EVERY, FORMS, SOMETIMES
from tests.support.settings import BF16, SETTINGS
from trainer_plugins import NpuFlattenCallback, OffloadCallback, Trainer
from trainer_plugins.training.run import run_of

GRADIENTS = {"offload_optimizer": True, "offload_gradients": True}
MORE = {
    "tied under reentrant recompute": (
        {"model": lambda: partly_frozen(recompute_use_reentrant=True), "recompute": True},
        1e-5,
    ),
    "idle": ({"model": models.Experts, "max_steps": 8}, 1e-5),
    "shared gradient": ({"model": models.SharedGradient, "optimizer": models.momentum}, 1e-5),
    "bf16 accumulation": ({**BF16, "gradient_accumulation_steps": 3}, 2e-2),
}


@pytest.mark.parametrize("name", SETTINGS | MORE)
def test_training_with_offloaded_gradients_is_stock(npu, tmp_path, name):
    flags, tolerance = (SETTINGS | MORE)[name]
    stock = train(tmp_path, **flags)
    everything = {
        "offload_update": "device",
        "flatten_param_grads": True,
        "offload_dir": str(tmp_path),
        "offload_ratio": 0.6,
    }
    for lazy, more in ((1, {"trainer_class": StockTrainer}), (2, everything)):
        with emu.lazy(lazy):
            ours = train(tmp_path, **GRADIENTS, **more, **flags)
        assert_close(outcome(ours), outcome(stock), tolerance)
        assert ours.lr_scheduler.last_epoch == stock.lr_scheduler.last_epoch


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("name", EVERY)
def test_every_optimizer_and_disk_is_bit_for_bit_ram(tmp_path, name, device):
    paddle.set_device(device)
    loop = {"used": SOMETIMES, **FORMS.get(name, {})}
    with emu.lazy(2):
        in_ram, on_disk = (
            loops.run(EVERY[name], [OffloadCallback(bucket_mb=BUCKET, gradients=True, directory=folder)], **loop)
            for folder in (None, tmp_path / "new" / "folder")
        )
    assert_close(in_ram, loops.run(EVERY[name], **loop))
    assert_close(on_disk, in_ram, 0)
    assert not list((tmp_path / "new" / "folder").iterdir())


@pytest.mark.parametrize("scale", [256.0, 2.0**36], ids=["steps", "overflows"])
def test_a_custom_clip_sees_whole_unscaled_gradients_and_hides_no_overflow(npu, tmp_path, caplog, scale):
    flags = {"fp16": True, "scale_loss": scale, "gradient_accumulation_steps": 2, "optimizer": models.custom_clipped}
    with emu.lazy(2):
        ours = train(tmp_path, **GRADIENTS, **flags)
    assert_close(outcome(ours), outcome(train(tmp_path, **flags)), 1e-2 if scale == 256 else 0)
    assert "RelativeClip may compute anything, so whole gradients are brought to the device" in caplog.text


@pytest.mark.parametrize("release", [False, True])
def test_look_ahead_moves_the_parameters_whose_gradients_were_taken(npu, release):
    def run(callbacks):
        params = loops.parameters([(5, 3), (400,), (7,)])
        optimizer = paddle.incubate.LookAhead(paddle.optimizer.Adam(0.1, parameters=params), k=2)
        loops.begin(optimizer, callbacks)
        for callback in callbacks:
            callback.on_step_begin(None, None, None, optimizer=optimizer)
        for step, used in enumerate([{0, 1}, {0}, {0, 1}, {0, 1}]):
            loops.backward(params, step, used)
            optimizer.step()
            optimizer.clear_grad(not release)
        return {param.name: loops.array(param) for param in params}

    assert_close(run([OffloadCallback(gradients=True)]), run([]))


def test_under_look_ahead_the_scaler_hears_of_an_overflow(npu, tmp_path):
    flags = {"model": models.Tagger, "optimizer": models.look_ahead, "fp16": True, "scale_loss": 2.0**20}
    ours, stock = (train(tmp_path, max_steps=14, **flags, **own) for own in (GRADIENTS, {}))
    assert float(ours.scaler._scale) == float(stock.scaler._scale) < 2**20
    assert_close(weights(ours.model), weights(stock.model), 1e-4)


def test_a_parameter_that_the_clip_drops_gets_no_state(npu):
    def make(params):
        return paddle.optimizer.Adam(0.1, parameters=params, grad_clip=models.RelativeClip(0.5))

    assert_close(loops.run(make, [OffloadCallback(gradients=True)]), loops.run(make))


def test_gradients_come_down_during_the_backward_pass(npu):
    params = loops.parameters()
    callback, optimizer = OffloadCallback(gradients=True), EVERY["adamw"](params)
    loops.begin(optimizer, [callback, NpuFlattenCallback()])
    callback.on_step_begin(None, None, None, optimizer=optimizer)
    emu.reset_counters()
    loops.backward(params, 0)
    (lane,) = run_of(optimizer).step.lanes
    assert emu.counters()["d2h_bytes"] == 4 * lane.layout.size  # with the gaps that align a block's parameters
    assert emu.counters()["d2h_copies"] == len(lane.layout.blocks)
    assert paddle.base.core.eager.get_all_grads(params) == [None] * len(params)  # until they are touched


def test_a_second_train_remembers_idle_parameters(npu, tmp_path):
    results = []
    for flags in ({}, GRADIENTS):
        trainer = train(tmp_path, model=models.Experts, lr_scheduler_type="constant", **flags)
        trainer.train()
        results.append(outcome(trainer))
    assert_close(*results)


def test_an_abandoned_run_takes_no_gradients_from_the_next_trainer(npu, tmp_path):
    def fail(**_):
        raise RuntimeError("stop")

    first = make_trainer(tmp_path, callbacks=[Calls(on_step_begin=fail)], trainer_class=StockTrainer, **GRADIENTS)
    with pytest.raises(RuntimeError, match="stop"):
        first.train()
    assert_close(weights(train(tmp_path, model=lambda: first.model).model), weights(train(tmp_path).model))


def test_the_figures_reach_a_reporter_that_was_added_earlier(npu, tmp_path):
    seen = []

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.append(dict(logs))

    trainer = train(tmp_path, callbacks=[Reporter(), OffloadCallback(directory=tmp_path)], logging_steps=2, **BF16)
    count = sum(value.size for value in weights(trainer.model).values())
    figures = {name.removeprefix("offload_"): value for name, value in seen[1].items()}
    assert figures["bytes_to_host"] == figures["bytes_to_device"] == 2 * count
    assert figures["disk_bytes"] == pytest.approx(24 * count, rel=0.02)
    assert figures["peak_device_bytes"] >= 4 * count
    assert {"transfer_seconds", "update_seconds", "wait_seconds"} <= figures.keys()


@pytest.mark.parametrize("ratio", [-0.1, 1.5, float("nan"), "half"])
def test_a_ratio_outside_0_to_1(ratio):
    with pytest.raises(ValueError, match="from 0 to 1"):
        OffloadCallback(ratio=ratio)


def test_a_directory_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"file/state cannot take what is offloaded, which needs 14,272 bytes"):
        loops.run(EVERY["adamw"], [OffloadCallback(directory=tmp_path / "file" / "state")])


def test_a_directory_that_is_too_small(tmp_path):
    with paddle.LazyGuard():
        layer = paddle.nn.Linear(2**20, shutil.disk_usage(tmp_path).total // 2**22, bias_attr=False)
    optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
    with pytest.raises(OSError, match=r"needs [\d,]+ bytes .*: it has .* free"):
        loops.begin(optimizer, [OffloadCallback(directory=tmp_path, bucket_mb=2**16)])


@pytest.mark.parametrize("mode", [os.O_RDONLY, os.O_WRONLY], ids=["write", "read"])
def test_a_failure_in_a_worker_thread_names_the_directory_and_spares_the_checkpoint(npu, tmp_path, mode):
    def break_the_file(state, optimizer, **_):
        if state.global_step == 2:
            descriptor = run_of(optimizer).step.lanes[0].state.store._files[-1].fileno()
            os.dup2(other := os.open(f"/proc/self/fd/{descriptor}", mode), descriptor)
            os.close(other)

    flags = {
        "offload_optimizer": True,
        "offload_dir": str(tmp_path / "state"),
        "save_strategy": "steps",
        "save_steps": 2,
    }
    expected = outcome(train(tmp_path / "unbroken", **flags))
    with pytest.raises(OSError, match=r"--offload_dir .*state: Bad file descriptor"):
        train(tmp_path, callbacks=[Calls(on_step_begin=break_the_file)], **flags)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("offload_dir")]
    assert_close(outcome(train(tmp_path, tmp_path / "checkpoint-2", **flags)), expected, 0)


def test_ctrl_c_ends_the_run_and_a_kill_leaves_no_file(tmp_path):
    script = """
import signal, sys, paddle
from trainer_plugins.training.run import configure
from trainer_plugins.planning.placement import Offload, Placement
signal.signal(signal.SIGINT, signal.default_int_handler)
weight = paddle.create_parameter([2000, 2000], "float32")
optimizer = paddle.optimizer.AdamW(parameters=[weight])
configure(optimizer, lambda _: Placement(offload=Offload(bucket_mb=0.25, directory=sys.argv[1])))
weight.sum().backward()
optimizer.step()
print("stepping", flush=True)
while True:
    optimizer.step()
"""
    for signal in (2, 9):
        with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE, text=True) as process:
            try:
                assert "stepping\n" in iter(process.stdout.readline, "")
                process.send_signal(signal)
                assert process.wait(30) == -signal
            finally:
                process.kill()
        assert not list(tmp_path.iterdir())


def peak_ram_of(action):
    """How far the process grows while `action` runs."""
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = psutil.Process().memory_info().rss
    action()
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith("VmHWM")) - before


def test_unified_checkpoints_never_hold_the_state_in_ram(tmp_path):
    flags = {
        "offload_optimizer": True,
        "offload_dir": str(tmp_path),
        "unified_checkpoint": True,
        "optimizer_bucket_mb": 0.25,
    }
    flags |= {"model": lambda: llama(SMALL), "max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    grown = []

    class Watched(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            grown.append(peak_ram_of(partial(super()._save_checkpoint, *args, **kwargs)))

    trainer = make_trainer(tmp_path, trainer_class=Watched, **flags)
    trainer.train()
    resumed = make_trainer(tmp_path, **flags)
    resumed.create_optimizer_and_scheduler(1)

    def resume():
        resumed._load_optimizer_and_scheduler(str(tmp_path / "checkpoint-1"))
        loops.begin(resumed.optimizer, [OffloadCallback(bucket_mb=0.25, directory=tmp_path)])
        run_of(resumed.optimizer).prepare()

    grown.append(peak_ram_of(resume))
    assert len(grown) == 2
    assert max(grown) < 12 * 2**20  # of 50 MiB
    assert_close(loops.state(resumed.optimizer), loops.state(trainer.optimizer), 0)
