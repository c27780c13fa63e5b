"""The flags and callbacks give each installed trainer's own result."""

import json
from functools import partial
from pathlib import Path

import pytest

import trainer_plugins
from tests.pairings import installed, runs
from tests.pairings.runs import assert_close, outcome, paddle, train

OFFLOAD, FLATTEN = {"offload_optimizer": True}, {"flatten_param_grads": True}
MODES = {
    "offload": OFFLOAD,
    "device update": OFFLOAD | {"offload_update": "device"},
    "half offloaded": OFFLOAD | {"offload_ratio": 0.5},
    "flatten": FLATTEN,
    "streamed": OFFLOAD | {"offload_parameters": True, "offload_activations": True},
    "everything": OFFLOAD | FLATTEN | {"offload_gradients": True, "offload_dir": "scratch", "auto_dp": True},
}

pytestmark = pytest.mark.parametrize("package", installed.TRAINERS)


@pytest.fixture(autouse=True, params=installed.DEVICES)
def device(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paddle.set_device(request.param)
    yield
    paddle.set_device("cpu")


def has_our_step(seen):
    """A callback that notes the options in force, since a flag that does nothing also gives the stock result."""
    from trainer_plugins.compat.trainers.trainers import TrainerCallback
    from trainer_plugins.training.run import run_of

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer=None, **kwargs):
            options = run_of(optimizer).step.blueprint.placement
            seen.add((options.offload is not None, options.flatten))

    return Watch()


@pytest.mark.parametrize("mode", MODES)
def test_flags_give_the_stock_result(package, mode):
    flags, seen = MODES[mode], set()
    found = train(package, "ours", flags, callbacks=[has_our_step(seen)])
    assert seen == {("offload_optimizer" in flags, "flatten_param_grads" in flags)}
    assert_close(outcome(found), outcome(train(package, "stock")))


def test_the_automatic_fit_gives_the_stock_result(package):
    assert_close(outcome(train(package, "ours", {"offload_auto": True})), outcome(train(package, "stock")))


@pytest.mark.parametrize("by", ["flags", "callbacks"])
def test_the_stock_trainer_takes_flags_and_callbacks(package, by):
    seen = set()
    given = [trainer_plugins.OffloadCallback(), trainer_plugins.NpuFlattenCallback()] if by == "callbacks" else []
    flags = OFFLOAD | FLATTEN if by == "flags" else None
    found = train(package, "ours", flags, plain=True, callbacks=[*given, has_our_step(seen)])
    assert seen == {(True, True)}
    assert_close(outcome(found), outcome(train(package, "stock")))


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("flags", [FLATTEN, OFFLOAD | {"offload_gradients": True}, MODES["everything"]], ids=len)
def test_accumulated_gradients_are_averaged_once(package, flags, clip):
    momentum = partial(paddle.optimizer.Momentum, grad_clip=clip and paddle.nn.ClipGradByGlobalNorm(clip))
    run = partial(train, package, optimizer=momentum, gradient_accumulation_steps=3)
    assert_close(outcome(run("ours", flags)), outcome(run("stock")))


@pytest.mark.parametrize("name", ["Adam", "Lamb", "RMSProp", "Adamax", "SGD"])
def test_other_optimizers(package, name):
    run = partial(train, package, optimizer=getattr(paddle.optimizer, name), max_steps=2)
    assert_close(outcome(run("ours", OFFLOAD | FLATTEN)), outcome(run("stock")))


@pytest.mark.skipif(installed.PADDLE_2, reason="paddlenlp 2.8 has only AdamW")
@pytest.mark.parametrize("optim", ["adamw_mini", "adamw_custom"])
def test_the_trainers_own_optimizers(package, optim):
    run = partial(train, package, optim=optim)
    assert_close(outcome(run("ours", OFFLOAD | FLATTEN)), outcome(run("stock")))


@pytest.mark.parametrize("form", ["default", "unified"])
@pytest.mark.parametrize("mode", ["offload", "everything", "streamed"])
def test_checkpoints_pass_both_ways(package, mode, form):
    run = partial(train, package, save_strategy="steps", save_steps=2, **runs.FORMATS[package][form])
    expected = outcome(run("stock"))
    run("ours", MODES[mode])
    if package == "paddleformers":
        runs.start_fleet()
    assert {path.name for path in Path("ours/checkpoint-2").iterdir()} == {
        path.name for path in Path("stock/checkpoint-2").iterdir()
    }
    for saved_by, flags in (("ours", MODES[mode]), ("ours", None), ("stock", MODES[mode])):
        assert_close(outcome(run("resumed", flags, resume=f"{saved_by}/checkpoint-2")), expected)


def test_the_best_checkpoint_keeps_its_final_path(package):
    settings = {"save_strategy": "steps", "evaluation_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    run = partial(
        train, package, "ours", OFFLOAD, load_best_model_at_end=True, **settings, **runs.FORMATS[package]["default"]
    )
    run(max_steps=2)
    assert run(max_steps=3, resume="ours/checkpoint-2").state.best_model_checkpoint == "ours/checkpoint-2"


def test_the_trainers_own_offload_is_refused(package):
    if installed.PADDLE_2:
        pytest.skip("paddlenlp 2.8 has none")
    rival = {"paddlenlp": "offload_optim", "paddleformers": "tensorwise_offload_optimizer"}[package]
    with pytest.raises(ValueError, match=f"Remove --{rival}"):
        runs.make_trainer(package, "ours", OFFLOAD | {rival: True})


@pytest.mark.parametrize("mode", ["offload", "flatten", "everything"])
def test_bf16_with_fp32_gradients(package, mode):
    """paddleformers' default on a card. One step, since rounding to bf16 would magnify a last bit in the next."""
    if paddle.get_device() == "cpu":
        pytest.skip("the CPU has no half-precision matmul")
    settings = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "gradient_accumulation_steps": 2}
    run = partial(train, package, max_steps=1, max_grad_norm=0, **settings)
    found, expected = (run(*given).optimizer.state_dict() for given in (("ours", MODES[mode]), ("stock",)))
    assert_close(runs.arrays(found["master_weights"]), runs.arrays(expected["master_weights"]))
    assert_close(runs.arrays(found), runs.arrays(expected))


def test_a_watched_step_gives_a_trace_and_the_stock_result(package):
    found = train(package, "ours", OFFLOAD | {"offload_trace": "step.json"}, max_steps=6)
    events = json.loads(Path("step.json").read_text())["traceEvents"]
    assert events[0]["args"]["name"] == "step 5"
    assert "update" in {event.get("cat") for event in events}
    assert_close(outcome(found), outcome(train(package, "stock", max_steps=6)))
