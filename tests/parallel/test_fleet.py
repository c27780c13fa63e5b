"""Offload and flattening under the trainer's own parallelism, beside the same job without them."""

import os
from functools import cache, partial

import paddle
import pytest
from paddle.distributed import fleet
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLMPipe

from tests.parallel.jobs import Job
from tests.support import TINY, Calls, assert_close, llama, outcome, train


def pipeline():
    paddle.seed(7)
    return LlamaForCausalLMPipe(LlamaConfig(num_attention_heads=4, pipeline_parallel_degree=2, **TINY))


def tensor_parallel():
    rank = paddle.distributed.get_rank()
    model = llama(tensor_parallel_degree=2, tensor_parallel_rank=rank, tensor_parallel_output=False)
    # Gradients that differ between the ranks, so that only the broadcasts keep weights and moments equal.
    model.llama.norm.weight.register_hook(lambda gradient: gradient + 0.01 * rank)
    return model


def sync_everything(**_):
    strategy = fleet.fleet._user_defined_strategy
    strategy.sync_param_name = ["create_parameter"]
    configs = strategy.hybrid_configs["mp_configs"]
    configs.sync_param = configs.sync_moment = True


MODES = {
    "data": {"gradient_accumulation_steps": 2},
    "stage1": {"sharding": "stage1", "sharding_parallel_degree": 2},
    "tensor": {
        "tensor_parallel_degree": 2,
        "model": tensor_parallel,
        "callbacks": [Calls(on_train_begin=sync_everything)],
    },
    "pipeline": {"pipeline_parallel_degree": 2, "model": pipeline, "gradient_accumulation_steps": 2},
}
OURS = {
    "stock": {},
    "host": {"offload_optimizer": True},
    "flat": {"flatten_param_grads": True},
    "both": {"offload_optimizer": True, "offload_update": "device", "flatten_param_grads": True},
}
PRECISIONS = {
    "fp32": ({}, 1e-5),
    "fp16": ({"fp16": True, "fp16_opt_level": "O2", "scale_loss": 256.0, "amp_master_grad": True}, 2e-2),
}


def run(flags, folder):
    return outcome(train(folder, save_strategy="steps", save_steps=2, **flags))


def resumed(flags, source, folder):
    return outcome(train(folder, folder.parent / source / "checkpoint-2", **flags))


def refused(stage, folder):
    with pytest.raises(ValueError, match=f"does not work with --sharding {stage}"):
        train(folder, offload_optimizer=True, sharding=stage, sharding_parallel_degree=2)
    return True


def scenarios(ranks, device):
    mode = os.environ["FLEET_MODE"]
    found = {
        f"{precision} {name}": partial(run, MODES[mode] | flags | ours)
        for precision, (flags, _) in PRECISIONS.items()
        for name, ours in OURS.items()
    }
    found["fp32 resumed"] = partial(resumed, MODES[mode] | OURS["both"], "fp32 host")
    if mode == "stage1":
        found |= {stage: partial(refused, stage) for stage in ("stage2", "stage3")}
    return found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @cache
    def job(mode):  # a process can set up fleet only once
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FLEET_MODE", mode)
            return Job("tests.parallel.test_fleet", 2, "npu", tmp_path_factory.mktemp("ranks"))

    return job


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("mode", MODES)
def test_each_rank_gets_the_stock_result(job, mode, precision):
    for name in ["host", "flat", "both", *["resumed"] * (precision == "fp32")]:
        for found, expected in zip(job(mode)[f"{precision} {name}"], job(mode)[f"{precision} stock"], strict=True):
            assert_close(found, expected, PRECISIONS[precision][1])


@pytest.mark.parametrize("stage", ["stage2", "stage3"])
def test_later_stages_are_refused_by_name(job, stage):
    assert job("stage1")[stage] == [True, True]
