"""`--offload_auto` never runs out of memory, trains as stock does, and keeps on the device what there is room for."""

import shlex
from functools import partial

import paddle
import pytest
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import PdArgumentParser
from paddlenlp.trainer import Trainer as StockTrainer

from tests import emulated_device as emu
from tests.processes.jobs import Job
from tests.support import (
    SMALL,
    Calls,
    assert_close,
    make_trainer,
    outcome,
    parameter_count,
    partly_frozen,
    train,
    weights,
)
from tests.support.caps import built, growing, rows
from trainer_plugins import OffloadCallback, TrainingArguments
from trainer_plugins.compat.paddle import devices
from trainer_plugins.foundation import host_limits
from trainer_plugins.training.run import run_of

pytestmark = pytest.mark.usefixtures("gapless_device")
MIB = 2**20
SHALLOW = SMALL | {"num_hidden_layers": 4}  # 3.4M parameters, or 52 MiB in training


def room(size):
    """Beyond what earlier tests have left on the device."""
    return emu.release_cache() + size * MIB


def placements(found):
    return Calls(on_optimizer_begin=lambda optimizer, **_: found.append(run_of(optimizer).placement.offload))


def test_the_deep_llama_in_the_smallest_cap(tmp_path):
    with emu.capped(room(24)):
        assert growing(tmp_path, "bfloat16", offload_auto=True).state.global_step == 5


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    paddle.set_device("npu")
    return weights(growing(tmp_path_factory.mktemp("stock"), "float32").model)


@pytest.mark.parametrize("cap", [48, 300])
def test_the_deep_llama_trains_as_stock(stock, tmp_path, cap):
    seen = []
    with emu.capped(room(cap)):
        trainer = growing(tmp_path, "float32", offload_auto=True, callbacks=[placements(seen)])
        assert_close(weights(trainer.model), stock)
    assert (seen[0].ratio, seen[0].parameters, seen[0].activations) == (1, True, True)
    assert seen[-1] != seen[0] or cap == 48


def test_a_job_that_fits_moves_nothing_from_step_2(tmp_path, caplog):
    moved = []

    def note(**_):
        moved.append(emu.counters()["h2d_bytes"] + emu.counters()["d2h_bytes"])

    trainer = make_trainer(
        tmp_path, partial(built, SHALLOW, "float32", True), offload_auto=True, optimizer_bucket_mb=32
    )
    trainer.add_callback(Calls(on_step_begin=lambda **_: emu.reset_counters(), on_optimizer_end=note))
    trainer.train()
    assert moved[0] > 8 * parameter_count(trainer.model)
    assert max(moved[1:]) < 0.01 * parameter_count(trainer.model)
    assert "All of it fits on the device." in caplog.text


def test_a_longer_batch_in_the_middle_of_a_step_and_a_budget(tmp_path):
    job, seen, reserved = {"lengths": (8, 8, 8, 8, 8, 192, 192, 8), "gradient_accumulation_steps": 2}, [], []
    expected, budget = outcome(growing(tmp_path, "float32", SHALLOW, **job)), room(64)
    probe = Calls(on_optimizer_begin=lambda **_: reserved.append(devices.reserved_bytes()))
    trainer = growing(
        tmp_path, "float32", SHALLOW, offload_device_memory=budget, callbacks=[placements(seen), probe], **job
    )
    assert_close(outcome(trainer), expected)
    assert seen[0] != seen[1] == seen[2] == seen[3]
    assert max(reserved) <= budget


def test_a_longer_evaluation_during_and_after_training(tmp_path):
    def run(hosted, **flags):
        job = {"evaluation_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2, "adam_epsilon": 1e-4}
        trainer = make_trainer(tmp_path, partial(built, SHALLOW, "float32", hosted), **job, **flags)
        trainer.train_dataset, trainer.eval_dataset = rows([4] * 4), rows([4, 256])
        losses = []
        trainer.add_callback(Calls(on_evaluate=lambda metrics, **_: losses.append(metrics["eval_loss"])))
        trainer.train()
        trainer.evaluate()
        return losses, outcome(trainer)

    (losses, expected), seen = run(False), []
    with emu.capped(room(44)):
        found = run(True, offload_auto=True, optimizer_bucket_mb=32, callbacks=[placements(seen)])
    assert len(losses) > 1
    assert found[0] == pytest.approx(losses, rel=1e-5)
    assert_close(found[1], expected)
    assert seen[0] != seen[1] == seen[2]


@pytest.mark.parametrize(("adapters", "unified"), [(False, True), (True, False)])
def test_epochs_resuming_and_the_best_model(tmp_path, adapters, unified):
    def model(hosted):
        network = built(SHALLOW, "float32", hosted)
        if adapters:
            network = LoRAModel(network, LoRAConfig(target_modules=[".*q_proj.*"], r=4, dtype="float32"))
            network.mark_only_lora_as_trainable()
        return network

    def run(name, resume=None, **flags):
        job = {"max_steps": -1, "num_train_epochs": 2, "gradient_accumulation_steps": 2, "adam_epsilon": 1e-4}
        job |= {"save_strategy": "steps", "save_steps": 3, "evaluation_strategy": "steps", "eval_steps": 3}
        job |= {"load_best_model_at_end": True, "unified_checkpoint": unified, "optimizer_bucket_mb": 32}
        trainer = make_trainer(tmp_path / name, partial(model, bool(flags)), **job, **flags)
        trainer.train_dataset = rows([4, 4, 4, 4, 32, 4, 4], batch=1)
        trainer.train(resume and str(tmp_path / resume / "checkpoint-3"))
        return outcome(trainer)

    expected, resumed, seen = run("stock"), run("stock again", "stock"), []
    auto = {"offload_auto": True, "callbacks": [placements(seen)]}
    with emu.capped(room(12 if adapters else 36)):
        assert_close(run("auto", **auto), expected)
        assert_close(run("auto again", "auto", **auto), resumed)
    assert seen[0] != seen[1]
    assert all(offload.flags() for offload in seen)


def test_gradients_that_an_epoch_leaves_over_are_kept(tmp_path):
    def run(hosted, **flags):
        def lengthen(**_):
            trainer.train_dataset[:] = rows([48] * 5, batch=1)

        job = {"gradient_accumulation_steps": 2, "evaluation_strategy": "epoch", "adam_epsilon": 1e-4}
        trainer = make_trainer(tmp_path, partial(built, SHALLOW, "float32", hosted), **job, **flags)
        trainer.train_dataset, trainer.eval_dataset = rows([4] * 5, batch=1), rows([256])
        trainer.add_callback(Calls(on_epoch_end=lengthen))
        trainer.train()
        return outcome(trainer)

    expected = run(False)
    with emu.capped(room(44)):
        assert_close(run(True, offload_auto=True, optimizer_bucket_mb=32), expected)
    assert_close(run(True, offload_device_memory=room(80), optimizer_bucket_mb=32), expected)


def test_the_logged_flags_give_the_same_placement(tmp_path, caplog):
    seen, again = [], []
    # With its gradients offloaded, a part of the state fits, whichever placement the timings favour.
    job = {"offload_device_memory": room(32), "offload_gradients": True}
    growing(tmp_path, "float32", SHALLOW, (8, 8), callbacks=[placements(seen)], **job)
    words = shlex.split(caplog.text.partition("The same with fixed flags: ")[2].splitlines()[0])
    parsed = PdArgumentParser(TrainingArguments).parse_args(["--output_dir", "unused", *words])
    flags = {word[2:]: getattr(parsed, word[2:]) for word in words if word.startswith("--")}
    growing(tmp_path, "float32", SHALLOW, (8,), callbacks=[placements(again)], **flags)
    assert 0 < seen[-1].ratio < 1
    assert again[0].flags() == seen[-1].flags()
    assert flags["optimizer_bucket_mb"] == seen[-1].bucket_mb


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ({"offload_optimizer": True}, {"ratio": 1, "parameters": False}),
        ({"offload_parameters": True}, {"ratio": 1, "parameters": True, "activations": False}),
        ({"offload_activations": True, "optimizer_bucket_mb": 3}, {"ratio": 0, "activations": True, "bucket_mb": 3}),
        ({"offload_ratio": 0.5, "offload_update": "device"}, {"ratio": 0.5, "update": "device"}),
        ({"offload_state_bits": 16}, {"ratio": 1, "state_bits": 16}),
        ({"offload_dir": "state"}, {"ratio": 0, "directory": None}),
    ],
    ids=str,
)
def test_flags_that_were_given_are_kept(tmp_path, monkeypatch, flags, kept):
    monkeypatch.chdir(tmp_path)
    seen = []
    train(tmp_path, max_steps=2, offload_auto=True, callbacks=[placements(seen)], **flags)
    assert {name: getattr(seen[-1], name) for name in kept} == kept


@pytest.mark.parametrize("has_disk", [True, False])
def test_with_little_ram(tmp_path, monkeypatch, has_disk):
    seen, flags = [], {"offload_dir": str(tmp_path)} if has_disk else {}
    trainer = make_trainer(
        tmp_path,
        partial(built, SHALLOW, "float32", True),
        [placements(seen)],
        offload_auto=True,
        **flags,
        max_steps=2,
        optimizer_bucket_mb=1,
    )
    monkeypatch.setattr(host_limits, "memory", lambda: host_limits.Memory(2**40, 20 * MIB))
    trainer.train()
    assert (seen[0].directory is not None, seen[0].ratio < 1) == (has_disk, not has_disk)


@pytest.mark.parametrize(
    "job",
    [
        {"optimizer": lambda model, rate: paddle.optimizer.Lamb(rate, parameters=model.parameters())},
        {"fp16": True},
        {"flatten_param_grads": True},
    ],
    ids=["Lamb", "fp16", "flat"],
)
def test_dropout_idle_weights_saving_and_the_stock_trainer(tmp_path, job):
    def model():
        network = partly_frozen()
        network.llama.norm.register_forward_post_hook(lambda _, __, output: paddle.nn.functional.dropout(output))
        return network

    job = job | {"model": model, "save_strategy": "steps", "save_steps": 1, "trainer_class": StockTrainer}
    expected = outcome(train(tmp_path / "stock", **job | {"flatten_param_grads": False}))
    found = outcome(train(tmp_path, callbacks=[OffloadCallback(auto=True)], **job))
    assert_close(found, expected, 1e-2 if "fp16" in job else 1e-5)


def test_bad_input(tmp_path):
    with pytest.raises(ValueError, match=r"--offload_device_memory.*'20' is not a size"):
        TrainingArguments(str(tmp_path), device="cpu", offload_device_memory="20")
    optimizer = paddle.optimizer.AdamW(parameters=paddle.nn.Linear(2, 2).parameters())
    with pytest.raises(ValueError, match="watches a Trainer's batches"):
        OffloadCallback(auto=True).on_train_begin(None, None, None, optimizer=optimizer)


RANK_LENGTHS = (8, 8, 8, 8, 8, 160, 8, 8)  # only the second rank gets the long batch


def on_ranks(level, folder):
    seen, flags = [], {"auto_dp": True, "auto_dp_sharding_level": level} if level is not None else {}
    budget = "96MiB" if level is None else "44MiB"  # the trainer's own parallelism keeps more on the device
    job = {"offload_device_memory": budget, "optimizer_bucket_mb": 32, "adam_epsilon": 1e-4, **flags}
    job |= {"evaluation_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 1}
    trainer = make_trainer(folder, partial(built, SHALLOW, "float32", True), [placements(seen)], **job)
    trainer.train_dataset, trainer.eval_dataset = rows(RANK_LENGTHS, batch=1), rows(RANK_LENGTHS[4:6], batch=1)
    trainer.train()
    return seen, weights(trainer.model)


def scenarios(ranks, device):
    return {f"level {level}": partial(on_ranks, level) for level in (None, 0, 3)}


def test_all_ranks_choose_alike(tmp_path):
    job = Job("tests.callbacks.test_auto", 2, "npu", tmp_path, timeout=240)
    model = partial(built, SHALLOW, "float32", False)
    trainer = make_trainer(tmp_path, model, gradient_accumulation_steps=2, adam_epsilon=1e-4)
    trainer.train_dataset = rows(RANK_LENGTHS, batch=1)
    trainer.train()
    for name in scenarios(2, "npu"):
        (first, found), (second, _) = job[name]
        assert first == second
        assert_close(found, weights(trainer.model), 1e-4)
        if name != "level None":
            assert first[0] != first[1] == first[2]


def test_a_budget_that_cannot_be_kept_stops_the_run(npu, tmp_path):
    with pytest.raises(ValueError, match=r"--offload_device_memory allows 1.00 KiB, and a step needs .* Raise it"):
        train(tmp_path, offload_device_memory="1KiB")
