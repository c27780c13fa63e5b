"""Wherever SIGTERM strikes, the resumed run is the uninterrupted one, with dropout and the stock trainer's shuffling.

The signal is real, and an exception stands for the death. `tests/training/test_preemption.py` has processes that die.
"""

import os
import random
import signal
from pathlib import Path

import numpy as np
import paddle
import pytest

from tests.pairings import installed, runs
from trainer_plugins.compat.native import sigterm

pytestmark = pytest.mark.parametrize("package", installed.TRAINERS)
BY_EPOCH = {"evaluation_strategy": "epoch", "save_strategy": "epoch"}
DROPOUT = 0 if installed.PADDLE_2 else 0.2  # it pickles only the seed of its CPU generator, and not the position
# The rows of an epoch, the event that gets the signal and after how many steps, and the step of the checkpoint.
STRIKES = {
    "in a later epoch": (6, "on_substep_end", 4, 5),
    "in an epoch's last step": (6, "on_step_begin", 2, 3),
    "in a batch that is left over": (7, "on_substep_end", 2, 4),
    "in an evaluation": (6, "on_prediction_step", 6, 6),
    "in the last step": (6, "on_step_begin", 9, 10),
}


class Died(BaseException):
    pass


@pytest.fixture(autouse=True)
def survives(monkeypatch):
    def die():
        sigterm._records[-1].count = 0
        raise Died

    monkeypatch.setattr(sigterm, "die", die)
    monkeypatch.setattr(paddle.device, "synchronize", lambda: None)  # paddleformers calls it for the CPU too
    paddle.set_device("cpu")


def make(package, folder, rows, strike=None):
    class Striker(runs.stock(package).TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            paddle.rand([3])  # as one that samples

    def send(args, state, control, **kwargs):
        if state.global_step == strike[1]:
            setattr(striker, strike[0], lambda *args, **kwargs: None)
            os.kill(os.getpid(), signal.SIGTERM)

    striker, model = Striker(), runs.llama(package)
    if strike:
        setattr(striker, strike[0], send)
    noise = lambda _, __, hidden: paddle.nn.functional.dropout(hidden, DROPOUT) * (1 + random.random())  # noqa: E731
    next(layer for layer in model.sublayers() if "MLP" in type(layer).__name__).register_forward_post_hook(noise)
    settings = {"max_steps": 10, "gradient_accumulation_steps": 2, "save_total_limit": 1, **BY_EPOCH}
    settings |= runs.FORMATS[package]["default"]
    trainer = runs.make_trainer(package, folder, {"offload_optimizer": True}, [striker], model=model, **settings)
    del type(trainer)._get_train_sampler
    trainer.train_dataset = paddle.io.Subset(runs.Tokens(), range(rows))
    return trainer


@pytest.fixture(scope="module")
def uninterrupted():
    return {}


@pytest.mark.parametrize("name", STRIKES)
def test_the_resumed_run_is_the_uninterrupted_one(package, tmp_path, uninterrupted, name):
    rows, *strike, step = STRIKES[name]
    if (package, rows) not in uninterrupted:
        (whole := make(package, tmp_path / "whole", rows)).train()
        uninterrupted[package, rows] = runs.weights(whole)
    with pytest.raises(Died):
        make(package, tmp_path / "run", rows, strike).train()
    assert [path.name for path in Path(tmp_path / "run").glob("*checkpoint*")] == [f"checkpoint-{step}"]
    resumed = make(package, tmp_path / "run", rows)
    np.random.seed(99)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.global_step == 10
    runs.assert_close(runs.weights(resumed), uninterrupted[package, rows], 0)
