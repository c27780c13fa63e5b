"""Saves lose none of the user's files, and saving and resuming need little host memory."""

import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import psutil
import pytest
from paddlenlp.trainer import Trainer as StockTrainer

import trainer_plugins
from tests import emulated_device as emu
from tests.processes.jobs import Job
from tests.support import SMALL, Calls, assert_close, llama, make_trainer, outcome, parameter_count, train
from trainer_plugins.checkpoint import pickles

SAVING = {"save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize("base", [StockTrainer, trainer_plugins.Trainer])
def test_what_a_subclass_writes_is_kept(tmp_path, base):
    class Exports(base):
        def _save_checkpoint(self, *args, **kwargs):
            own = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            paddle.save({}, str(own / "before.pdparams"))
            super()._save_checkpoint(*args, **kwargs)
            (own / "after.txt").write_text((own / "trainer_state.json").read_text())
            Path(self.args.output_dir, "latest").write_text(own.name)

        def _save(self, output_dir, **kwargs):
            super()._save(output_dir, **kwargs)
            for folder in (Path(self.args.output_dir, "exports"), Path(output_dir).parent / "beside", Path(output_dir)):
                paddle.save({}, str(folder / f"step-{self.state.global_step}.pdparams"))

    def files(folder, **flags):
        trainer = train(folder, trainer_class=Exports, max_steps=6, save_total_limit=2, **SAVING, **flags)
        assert type(trainer).__bases__ == (Exports,)
        return {str(path.relative_to(folder)) for path in folder.rglob("*")} | {(folder / "latest").read_text()}

    # With no launcher, the stock trainer ignores the limit.
    kept = {name for name in files(tmp_path / "stock") if not name.startswith("checkpoint-2")}
    assert files(tmp_path / "ours", offload_optimizer=True) == kept


def test_resuming_passes_over_an_empty_checkpoint(tmp_path):
    expected = outcome(train(tmp_path, offload_optimizer=True, save_strategy="steps", save_steps=3))
    (tmp_path / "checkpoint-4").mkdir()
    trainer = make_trainer(tmp_path, offload_optimizer=True)
    trainer.train(resume_from_checkpoint=True)
    assert_close(outcome(trainer), expected, 0)


@pytest.mark.parametrize("nested", [False, True])
def test_pickles_are_paddles(tmp_path, nested):
    values = {"large": paddle.rand([300, 200]).T, "half": paddle.rand([5]).astype("bfloat16"), "one": paddle.ones([])}
    values |= {"empty": paddle.ones([0, 3]), "flags": paddle.ones([2], "bool")}
    values |= (
        {"master_weights": {"w": paddle.rand([70000])}, "LR_Scheduler": {"last_lr": np.float64(0.1)}} if nested else {}
    )
    paddle.save(values, str(tmp_path / "stock"))
    pickles.save(values, tmp_path / "ours")
    expected = paddle.load(str(tmp_path / "stock"), return_numpy=True)
    np.testing.assert_equal(paddle.load(str(tmp_path / "ours"), return_numpy=True), expected)
    for name in ("stock", "ours"):
        np.testing.assert_equal(pickles.load(tmp_path / name), expected)
    assert paddle.load(str(tmp_path / "ours"))["large"].name == values["large"].name


@contextmanager
def highest_memory(found):
    """Resident bytes, which count mapped files too, less the emulated device's memory."""
    process, done, samples = psutil.Process(), threading.Event(), []

    def sample():
        while not done.is_set():
            samples.append(process.memory_info().rss - paddle.device.memory_reserved())
            time.sleep(0.0005)

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        found.append(max(samples))


def added_bytes(flags, folder):
    """A parameter: what a save adds to training, and what resuming adds to the training that follows it."""
    wide = partial(llama, SMALL | {"hidden_size": 512, "intermediate_size": 1376})
    flags = {"max_steps": 3, "optimizer_bucket_mb": 1, **SAVING, **flags}
    flags["offload_dir"] = str(folder.parent) if flags.get("offload_dir") else None
    levels, peaks = [], []

    def note_level(**_):
        with highest_memory(levels):
            time.sleep(0.01)

    class Measured(trainer_plugins.Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            note_level()
            with highest_memory(peaks):
                super()._save_checkpoint(*args, **kwargs)

    count = parameter_count(train(folder, model=wide, trainer_class=Measured, **flags).model)
    emu.reset_peak()
    resuming = highest_memory(peaks)
    loaded = Calls(on_substep_end=note_level, on_optimizer_begin=lambda **_: resuming.__exit__(None, None, None))
    trainer = make_trainer(folder, wide, [loaded], gradient_accumulation_steps=2, ignore_data_skip=True, **flags)
    resuming.__enter__()
    trainer.train(str(folder / "checkpoint-2"))
    return [(peak - level) / count for peak, level in zip(peaks, levels, strict=True)]


BF16 = {"bf16": True, "fp16_opt_level": "O2"}
PLACES = {
    1: {"RAM": {"offload_optimizer": True}, "disk": {"offload_dir": True, **BF16}},
    2: {"sharded": {"auto_dp": True, "auto_dp_sharding_level": 3, "offload_optimizer": True, **BF16}},
}


def folders_during_a_save(folder):
    """A kill at this moment leaves what the trainer would take for a checkpoint."""

    class Looks(trainer_plugins.Trainer):
        def _get_learning_rate(self):
            self.lr_scheduler.state_dict = partial(look, type(self.lr_scheduler).state_dict, self.lr_scheduler)
            return super()._get_learning_rate()

    def look(original, schedule):
        seen.append([path.name for path in folder.glob("checkpoint-*")])
        return original(schedule)

    seen = []
    train(folder, trainer_class=Looks, auto_dp=True, unified_checkpoint=True, max_steps=2, logging_steps=1, **SAVING)
    return seen


def scenarios(ranks, device):
    if ranks > 1:
        paddle.distributed.fleet.init(is_collective=True)
    return {
        f"{place} {unified}": partial(added_bytes, {**flags, "unified_checkpoint": unified})
        for place, flags in PLACES[ranks].items()
        for unified in (False, True)
    } | ({"folders": folders_during_a_save} if ranks > 1 else {})


@pytest.mark.parametrize("ranks", PLACES)
def test_saving_and_resuming_add_at_most_three_bytes_a_parameter(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed memory leaves the process, and hides nothing
    job = Job("tests.checkpoint.test_saves", ranks, "npu", tmp_path)
    figures = {f"{place} {unified}": job[f"{place} {unified}"] for place in PLACES[ranks] for unified in (False, True)}
    print(figures)
    assert np.max(list(figures.values())) <= 3, figures
    if ranks > 1:
        assert job["folders"][0]
        assert not any(job["folders"][0])
