"""Offload and flattening under the trainer's own parallelism, beside the same job without them."""

import os
from functools import cache, partial

import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet

from tests.processes.jobs import Job
from tests.support import Calls, assert_close, outcome, train


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.astype("float32"), labels)


def pipeline():
    paddle.seed(7)
    stages = [nn.Embedding(64, 16), nn.Linear(16, 40), nn.Linear(40, 40), nn.Linear(40, 64)]
    return fleet.meta_parallel.PipelineLayer(
        stages, topology=fleet.get_hybrid_communicate_group().topology(), loss_fn=loss_of
    )


class TensorParallel(nn.Layer):
    """Each rank has half of the hidden units. Paddle's own parallel layers have no CPU kernels."""

    def __init__(self):
        super().__init__()
        paddle.seed(7 + paddle.distributed.get_rank())
        self.embedding, self.up, self.down = nn.Embedding(64, 32), nn.Linear(32, 20), nn.Linear(20, 64, bias_attr=False)
        for param in (*self.up.parameters(), self.down.weight):
            param.is_distributed = True

    def forward(self, input_ids, labels):
        # The embedding's gradient differs between the ranks, so only the broadcasts keep its copies equal.
        own = self.down(self.up(self.embedding(input_ids)).tanh())
        total = own.detach().clone()
        paddle.distributed.all_reduce(total)
        return loss_of(own + (total - own.detach()), labels)


def sync_everything(**_):
    strategy = fleet.fleet._user_defined_strategy
    strategy.sync_param_name = ["embedding"]
    configs = strategy.hybrid_configs["mp_configs"]
    configs.sync_param = configs.sync_moment = True


MODES = {
    "data": {"gradient_accumulation_steps": 2},
    "stage1": {"sharding": "stage1", "sharding_parallel_degree": 2},
    "tensor": {
        "tensor_parallel_degree": 2,
        "model": TensorParallel,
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


def scenarios(ranks, device):
    mode = os.environ["FLEET_MODE"]
    found = {
        f"{precision} {name}": partial(run, MODES[mode] | flags | ours)
        for precision, (flags, _) in PRECISIONS.items()
        for name, ours in OURS.items()
    }
    found["fp32 resumed"] = partial(resumed, MODES[mode] | OURS["both"], "fp32 host")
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


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_broadcasts_of_tensor_parallelism_reach_offloaded_state(job, precision):
    first, second = job("tensor")[f"{precision} host"]
    # Under a master weight, fleet looks for the moments by the wrong name and leaves them out.
    names = [name for name in first if "embedding" in name and (precision == "fp32" or "moment" not in name)]
    assert len(names) >= 4
    assert_close({name: second[name] for name in names}, {name: first[name] for name in names}, 0)
