"""`--auto_dp` on two ranks gives what each installed trainer gives on one, with twice the batch."""

from functools import partial

import pytest

from tests.pairings import installed, runs
from tests.pairings.runs import assert_close, paddle, train, weights
from tests.processes.jobs import Job
from trainer_plugins.compat import versions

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


def scenarios(ranks, device):
    found = {}
    for package in installed.TRAINERS:
        for form in ("unified", "default"):  # a trainer starts the fleet that the first needs only in a new process
            found[f"{package}-{form}"] = partial(resumed, package, form)
        for level in LEVELS:
            flags = {"auto_dp": True, "auto_dp_sharding_level": level}
            found[f"{package}-{level}"] = partial(accumulating, package, flags=flags)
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


@pytest.mark.parametrize("level", LEVELS)
def test_each_level(job, tmp_path, package, level):
    expected = accumulating(package, tmp_path, per_device_train_batch_size=2)
    for found in job[f"{package}-{level}"]:
        assert_close(found, expected)


@pytest.mark.parametrize("form", ["default", "unified"])
def test_shards_are_saved_and_resumed(job, tmp_path, package, form):
    expected = weights(train(package, tmp_path, per_device_train_batch_size=2))
    for found in job[f"{package}-{form}"]:
        assert_close(found, expected)


def test_a_late_hook_sees_the_gradient_or_stops_the_run(job, tmp_path, package):
    for found in job[f"{package}-hook"]:
        if versions.is_paddle_2():
            assert "Register it before train()" in found
        else:
            assert found == with_a_late_hook(package, tmp_path)
