"""Faults, through the real trainer. After each, the last complete checkpoint resumes to an unbroken run's weights."""

import gc
import os
import random
import resource
import signal
import subprocess
import sys

import numpy as np
import paddle
import psutil
import pytest
from paddlenlp.trainer import Trainer as StockTrainer

from tests import emulated_device as emu
from tests.support import Calls, assert_close, llama, make_trainer, outcome, train, weights
from tests.support.models import Tagger


def everything(folder, **more):
    flags = {"offload_optimizer": True, "offload_gradients": True, "flatten_param_grads": True, "offload_ratio": 0.7}
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "max_steps": 8}
    return {
        "model": llama if more.get("unified_checkpoint") else Tagger,
        "offload_dir": str(folder / "state"),
        **flags,
        **saving,
        **more,
    }


def be_killed(folder):
    """Runs in a process of its own, and forks a run for each kill, since importing takes far longer than they do."""
    paddle.set_device("cpu")
    for trial in range(8):
        if not (child := os.fork()):
            # The run dies at a random call into C after its first save. Most of its calls are made during saves.
            calls = iter(range(random.Random(trial).randrange(30_000), -1, -1))

            def count(frame, event, arg, calls=calls):
                if event == "c_call" and not next(calls):
                    os.kill(os.getpid(), signal.SIGKILL)

            armed = Calls(on_save=lambda count=count, **_: sys.setprofile(count))
            train(folder / str(trial), callbacks=[armed], **everything(folder, unified_checkpoint=trial % 2 == 1))
            os._exit(0)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL


def test_a_kill_at_a_random_moment(tmp_path):
    script = f"import pathlib, sys, {__name__} as module; module.be_killed(pathlib.Path(sys.argv[1]))"
    environment = {name: value for name, value in os.environ.items() if name != "CUSTOM_DEVICE_ROOT"}
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], check=True, timeout=200, env=environment, capture_output=True
    )
    expected = [
        weights(train(tmp_path / f"unbroken {unified}", **everything(tmp_path, unified_checkpoint=unified)).model)
        for unified in (False, True)
    ]
    assert list(tmp_path.glob("*/.unfinished-checkpoint")), "no kill came during a save"
    for trial in range(8):
        trainer = make_trainer(tmp_path / str(trial), **everything(tmp_path, unified_checkpoint=trial % 2 == 1))
        trainer.train(resume_from_checkpoint=True)
        assert_close(weights(trainer.model), expected[trial % 2], 0)
    assert not list((tmp_path / "state").iterdir())


@pytest.mark.parametrize("kind", [None, StockTrainer])
def test_a_full_disk(npu, tmp_path, kind):
    """A limit on the size of files makes writes fail part of the way, as a full disk does."""
    flags = everything(tmp_path, trainer_class=kind, offload_dir=None)
    expected, limits = outcome(train(tmp_path / "unbroken", **flags)), resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer = make_trainer(tmp_path / "run", **flags)

    def save(*args, original=trainer._save_ckpt_func):
        full = trainer.state.global_step == 3 and args[1].endswith(".pdopt")
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]) if full else limits)
        try:
            original(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    trainer._save_ckpt_func = save
    with pytest.raises(OSError, match="too large"):
        trainer.train()
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["checkpoint-2"]
    assert_close(outcome(train(tmp_path / "run", tmp_path / "run" / "checkpoint-2", **flags)), expected, 0)


@pytest.mark.parametrize("unified", [False, True])
def test_a_truncated_checkpoint_is_refused_by_name(tmp_path, unified):
    flags = everything(tmp_path, unified_checkpoint=unified, max_steps=1)
    train(tmp_path, **flags)
    files = [path for path in (tmp_path / "checkpoint-1").iterdir() if path.suffix not in ("", ".bin")]
    assert len(files) >= 5
    for path in files:
        whole = path.read_bytes()
        for length in (0, len(whole) // 2, len(whole) - 3):
            path.write_bytes(whole[:length])
            with pytest.raises(ValueError, match=f"{path.name} is truncated"):
                train(tmp_path, tmp_path / "checkpoint-1", **flags)
        path.write_bytes(whole)


@pytest.mark.parametrize("kind", [None, StockTrainer])
@pytest.mark.parametrize("where", ["backward", "update"])
def test_an_exception_in_a_step(npu, tmp_path, kind, where):
    armed = []

    def fail(value):
        if armed and not armed.pop():
            paddle.empty([2**40])
        return value

    def optimizer(model, schedule):
        model.layers[1].weight.register_hook(fail if where == "backward" else lambda gradient: None)
        optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())
        update = optimizer._append_optimize_op
        optimizer._append_optimize_op = lambda *args: update(*(fail(args) if where == "update" else args))
        return optimizer

    flags = everything(tmp_path, trainer_class=kind, optimizer=optimizer)
    expected = outcome(train(tmp_path / "unbroken", **flags))
    countdown = [[0] + [1] * 2 * (where == "update")]
    arm = Calls(on_step_begin=lambda state, **_: state.global_step == 3 and countdown and armed.extend(countdown.pop()))
    trainer = make_trainer(tmp_path, callbacks=[arm], **flags)
    with pytest.raises(MemoryError):
        trainer.train()
    trainer.save_model(str(tmp_path / "rescued"))
    rescued = paddle.load(str(tmp_path / "rescued" / "model_state.pdparams"), return_numpy=True)
    assert_close(rescued, weights(trainer.model), 0)
    trainer.optimizer.clear_grad()  # as in stock training, the failed step's gradients are still there
    trainer.train(str(tmp_path / "checkpoint-3"))
    assert_close(outcome(trainer), expected, 0)


@pytest.mark.parametrize("max_grad_norm", [0, 1.0])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_gradients_that_are_not_finite_behave_as_in_stock(npu, tmp_path, value, max_grad_norm):
    def model():
        tagger = Tagger()
        poison = paddle.to_tensor([value] + [0.0] * 23, "float32")
        tagger.layers[1].bias.register_hook(lambda gradient: gradient + poison)
        return tagger

    common = {"model": model, "max_steps": 1, "max_grad_norm": max_grad_norm}
    expected = outcome(train(tmp_path, **common))
    assert not all(np.isfinite(values).all() for values in expected.values())
    for flags in ({"offload_optimizer": True}, {"flatten_param_grads": True}, everything(tmp_path)):
        for name, found in outcome(train(tmp_path, **flags | common)).items():
            np.testing.assert_allclose(found, expected[name], rtol=1e-4, atol=1e-7, err_msg=name)


def test_nothing_grows_in_two_thousand_steps(npu, tmp_path):
    process, seen = psutil.Process(), []

    def look(state, **_):
        if state.global_step in (200, 2000):
            gc.collect()
            seen.append((process.memory_info().rss, emu.live_bytes(), process.num_fds(), process.num_threads()))

    trainer = make_trainer(
        tmp_path, callbacks=[Calls(on_step_end=look)], **everything(tmp_path, max_steps=2000, save_steps=150)
    )
    trainer.train_dataset.rows = np.tile(trainer.train_dataset.rows, (50, 1))  # one epoch, so one data loader
    loader = trainer.get_train_dataloader()
    loader.use_buffer_reader = False  # its thread puts the next batch on the device at a moment of its own
    trainer.get_train_dataloader = lambda: loader
    trainer.train()
    (rss, *counts), (later_rss, *later_counts) = seen
    assert later_rss - rss < 2**21
    assert all(later <= earlier for earlier, later in zip(counts, later_counts, strict=True)), seen
