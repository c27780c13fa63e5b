"""On several ranks paddleformers defaults to its own `--sharding stage1`."""

from functools import partial

import pytest

from tests.pairings import installed
from tests.pairings.runs import assert_close, train, weights
from tests.parallel.jobs import Job

pytestmark = [installed.long, pytest.mark.skipif("paddleformers" not in installed.TRAINERS, reason="needs it")]


def trained(flags, folder):
    # Under its own sharding, paddleformers clips only with `amp_master_grad`, which the CPU cannot run.
    trainer = train("paddleformers", folder, flags, split_param=False, max_grad_norm=0, gradient_accumulation_steps=2)
    return trainer.args.sharding_parallel_size, weights(trainer)


def scenarios(ranks, device):
    flags = {"offload_optimizer": True, "flatten_param_grads": True}
    return {"stock": partial(trained, None), "ours": partial(trained, flags)}


def test_offload_and_flattening_under_stage1(tmp_path):
    job = Job("tests.pairings.test_formers_sharding", 2, "cpu", tmp_path, timeout=200)
    for (shards, found), (_, expected) in zip(job["ours"], job["stock"], strict=True):
        assert shards == 2
        assert_close(found, expected)
