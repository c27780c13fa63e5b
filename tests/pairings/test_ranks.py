"""`--auto_dp` on two ranks gives what each installed trainer gives on one, with twice the batch."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest

from tests.pairings import installed, runs
from tests.pairings.runs import assert_close, paddle, train, weights
from tests.processes.jobs import Job
from trainer_plugins.compat import versions
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.recipes.adoption import Adoption
from trainer_plugins.recipes.command_line import split

LEVELS = (0, 1, 2, 3)
DEVICE = installed.DEVICES[-1]  # Paddle cannot load a flex checkpoint on several CPU ranks

pytestmark = [installed.long, pytest.mark.parametrize("package", installed.TRAINERS)]


def accumulating(package, folder, flags=None, **settings):
    return weights(
        train(package, folder, flags, optimizer=paddle.optimizer.Momentum, gradient_accumulation_steps=2, **settings)
    )


def resumed(package, form, folder):
    flags = {"auto_dp": True, "auto_dp_sharding_level": 3, "offload_optimizer": True}
    run = partial(train, package, folder, flags, save_strategy="steps", save_steps=2, **runs.FORMATS[package][form])
    run()
    return weights(run(resume=folder / "checkpoint-2"))


def with_a_late_hook(package, folder, flags=None, **settings):
    """The sizes of the gradients that a hook sees, or the error that stops the run."""
    seen = []

    class Late(runs.stock(package).TrainerCallback):
        def on_step_end(self, args, state, control, model=None, **_):
            if state.global_step == 1:
                model.parameters()[-1].register_hook(lambda gradient: seen.append(list(gradient.shape)))

    try:
        train(package, folder, flags, callbacks=[Late()], max_steps=2, **settings)
    except RuntimeError as error:
        return str(error)
    return seen


def rebuilt(folder):
    """Under `run`, `SFTTrainer` makes new arguments of plain ones, and the command line applies again."""
    sft = import_module("paddleformers.cli.train.sft.sft_trainer")
    with (patches := Patches()):
        Adoption(split(["--offload_auto", "--auto_dp_sharding_level", "0"]), patches)
        job = {"device": DEVICE, "sharding": "stage3", "amp_master_grad": False, "report_to": "none"}
        args = runs.stock("paddleformers").TrainingArguments(str(folder), **job)
        model, data = runs.llama("paddleformers"), runs.Tokens()
        args = sft.SFTTrainer(model, args=args, tokenizer=SimpleNamespace(), train_dataset=data).args
    return type(args).__name__, args.auto_dp, args.auto_dp_sharding_level, args.sharding, args._has_implied_offload


def scenarios(ranks, device):
    found = {}
    for package in installed.TRAINERS:
        for form in ("unified", "default"):  # a trainer starts the fleet that the first needs only in a new process
            found[f"{package}-{form}"] = partial(resumed, package, form)
        for level in LEVELS:
            flags = {"auto_dp": True, "auto_dp_sharding_level": level}
            found[f"{package}-{level}"] = partial(accumulating, package, flags=flags)
        found[f"{package}-stage"] = partial(accumulating, package, flags={"offload_optimizer": True}, sharding="stage3")
    if "paddleformers" in installed.TRAINERS:
        found["rebuilt"] = rebuilt
    for package in installed.TRAINERS:  # last, since it may stop in the middle of a pass
        found[f"{package}-hook"] = partial(
            with_a_late_hook, package, flags={"auto_dp": True, "offload_gradients": True}
        )
    return found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job("tests.pairings.test_ranks", 2, DEVICE, tmp_path_factory.mktemp("ranks"), timeout=200)


@pytest.fixture(autouse=True)
def device():
    paddle.set_device(DEVICE)


@pytest.mark.parametrize("level", [*LEVELS, "stage"])
def test_each_level(job, tmp_path, package, level):
    expected = accumulating(package, tmp_path, per_device_train_batch_size=2)
    for found in job[f"{package}-{level}"]:
        assert_close(found, expected)


@pytest.mark.parametrize("form", ["default", "unified"])
def test_shards_are_saved_and_resumed(job, tmp_path, package, form):
    expected = weights(train(package, tmp_path, per_device_train_batch_size=2))
    for found in job[f"{package}-{form}"]:
        assert_close(found, expected)


def test_the_stage_survives_the_rebuilding_of_the_arguments(job, package):
    if package == "paddlenlp":
        pytest.skip("its stock SFTTrainer fails on the arguments that it rebuilds")
    assert job["rebuilt"] == [("SFTConfig", True, 3, [], True)] * 2


def test_a_late_hook_sees_the_gradient_or_stops_the_run(job, tmp_path, package):
    for found in job[f"{package}-hook"]:
        if versions.is_paddle_2():
            assert "Register it before train()" in found
        else:
            assert found == with_a_late_hook(package, tmp_path)
