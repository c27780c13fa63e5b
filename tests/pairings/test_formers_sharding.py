"""On several ranks paddleformers defaults to its own `--sharding stage1`."""

from functools import partial

import pytest

from tests.pairings import installed
from tests.pairings.runs import assert_close, outcome, paddle, start_fleet, train, weights
from tests.processes.jobs import Job

pytestmark = [installed.long, pytest.mark.skipif("paddleformers" not in installed.TRAINERS, reason="needs it")]


def trained(flags, folder):
    # Under its own sharding, paddleformers clips only with `amp_master_grad`, which the CPU cannot run.
    trainer = train("paddleformers", folder, flags, split_param=False, max_grad_norm=0, gradient_accumulation_steps=2)
    return trainer.args.sharding_parallel_size, weights(trainer)


def saved_in_parts(folder):
    """With its defaults each rank saves flat ranges of the state, which end in the middle of a tensor."""
    train("paddleformers", folder, max_grad_norm=0, save_strategy="steps", save_steps=2, split_param=True)


def scenarios(ranks, device):
    flags = {"offload_optimizer": True, "flatten_param_grads": True}
    return {"stock": partial(trained, None), "ours": partial(trained, flags), "parts": saved_in_parts}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job("tests.pairings.test_formers_sharding", 2, "cpu", tmp_path_factory.mktemp("sharding"), timeout=200)


def test_offload_and_flattening_under_stage1(job):
    for (shards, found), (_, expected) in zip(job["ours"], job["stock"], strict=True):
        assert shards == 2
        assert_close(found, expected)


def test_one_rank_resumes_what_several_have_saved_in_parts(job, tmp_path):
    assert job["parts"]
    paddle.set_device("cpu")
    start_fleet()
    run = partial(train, "paddleformers", tmp_path, resume=job.folder / "parts/checkpoint-2", max_grad_norm=0)
    assert_close(outcome(run({"offload_optimizer": True})), outcome(run()))
