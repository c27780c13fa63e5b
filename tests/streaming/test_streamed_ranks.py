"""Streamed weights at every sharding level, and where level 3 leaves the weights."""

from functools import partial
from unittest import mock

import paddle
import pytest
from paddlenlp.trainer import Trainer as StockTrainer

from tests import emulated_device as emu
from tests.processes.jobs import Job
from tests.support import (
    SMALL,
    Calls,
    assert_close,
    llama,
    make_trainer,
    models,
    outcome,
    partly_frozen,
    train,
    user_code,
    weights,
)
from tests.support.epochs import uneven_epochs
from tests.support.experts import Mixture, Stacked
from tests.support.host_bytes import built
from tests.support.streaming import STREAMED, hosted
from trainer_plugins.compat.paddle import devices
from trainer_plugins.streaming import placing

CASES = {
    "recompute": (partly_frozen, {"recompute": True, "save_strategy": "steps", "save_steps": 2}, {}),
    "experts": (models.Experts, {}, {"offload_update": "device", "trainer_class": StockTrainer}),
    "stacked experts": (partial(Mixture, Stacked, 3), {"optimizer_bucket_mb": 0.125}, {}),
    "lamb": (user_code.Network, {"optimizer": models.lamb}, {"offload_dir": True}),
}


def at(level, **more):
    return {"auto_dp": True, "auto_dp_sharding_level": level, **more}


def on_ranks(case, level, folder):
    build, common, own = CASES[case]

    def model():
        network = hosted(build)()
        network.parameters()[0].add_(paddle.full([], float(paddle.distributed.get_rank())))
        return network

    own = own | {"offload_dir": str(folder) if "offload_dir" in own else None}
    return outcome(
        train(folder, model=paddle.no_grad()(model), adam_epsilon=1e-4, **at(level), **STREAMED, **common, **own)
    )


def peak(level, folder):
    emu.reset_peak()
    before, flags = emu.live_bytes(), at(level, bf16=True, fp16_opt_level="O2", optimizer_bucket_mb=0.25, max_steps=2)
    with emu.capped(emu.release_cache() + 15 * 2**20):  # too little for groups of a whole layer
        trainer = train(folder, model=partial(built, SMALL), **flags, **STREAMED)
    if paddle.distributed.get_rank():  # nothing needs the other rank any more
        weights(trainer.model)
        trainer.model(paddle.ones([1, 4], "int64"))
    return (emu.peak_bytes() - before) / 2**20


def ends_without_room(folder):
    def shrink(state, **_):
        if state.global_step == 2:
            capped.__enter__()

    expected = weights(train(folder, model=partial(llama, SMALL), max_steps=2, **at(3, optimizer_bucket_mb=1)).model)
    capped = mock.patch.object(devices, "capacity", devices.live_bytes)
    trainer = make_trainer(
        folder, partial(llama, SMALL), [Calls(on_step_end=shrink)], max_steps=2, **at(3, optimizer_bucket_mb=1)
    )
    try:
        trainer.train()
    finally:
        capped.__exit__(None, None, None)
    assert_close(weights(trainer.model), expected, 0)
    return sum(one.size for one in placing.host_copies(trainer.model))


def scenarios(ranks, device):
    found = {f"{case} {level}": partial(on_ranks, case, level) for case in CASES for level in range(4)}
    found |= {f"epochs {level}": partial(uneven_epochs, **at(level)) for level in range(4)}
    found["epochs streamed"] = partial(uneven_epochs, model=hosted(llama), **at(2), **STREAMED)
    return found | {f"peak {level}": partial(peak, level) for level in (1, 3)} | {"no room": ends_without_room}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job("tests.streaming.test_streamed_ranks", 2, "npu", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", CASES)
def test_ranks_train_as_one(job, npu, tmp_path, case):
    build, common, _ = CASES[case]
    expected = outcome(train(tmp_path, model=build, adam_epsilon=1e-4, gradient_accumulation_steps=2, **common))
    for level in range(4):
        for found in job[f"{case} {level}"]:
            assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("mode", [0, 1, 2, 3, "streamed"])
def test_an_epoch_that_ends_within_a_step(job, npu, tmp_path, mode):
    expected = uneven_epochs(tmp_path, per_device_train_batch_size=2)
    for found in job[f"epochs {mode}"]:
        assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("level", [1, 3])
def test_the_model_is_never_whole_on_a_device(job, level):
    assert max(job[f"peak {level}"]) <= 6


def test_level_3_leaves_weights_that_do_not_fit_on_the_host(job):
    assert min(job["no room"]) > 4 * 6.5e6
