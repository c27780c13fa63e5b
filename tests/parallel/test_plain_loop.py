"""`sharded_data_parallel` on four ranks, and distributed tensors."""

from functools import partial

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet import auto

from tests.parallel.jobs import Job
from tests.parallel.models import Experts
from tests.parallel.test_auto_dp import assert_as_one_rank
from tests.support import Tokens, assert_close, state
from trainer_plugins import sharded_data_parallel

CONFIGS = {
    "none": None,
    **{f"level {level}": {"sharding_level": level} for level in range(4)},
    "all keys": {"sharding_level": 3, "offload": True, "exclude_layer": ["experts.1"], "sharding_mesh_dim": "data"},
}
REFUSALS = {
    "no config key 'level'": {"level": 1},
    "must be 0, 1, 2 or 3": {"sharding_level": 5},
    "no axis 'tp'": {"sharding_mesh_dim": "tp"},
    "no such layer": {"exclude_layer": "Conv2D"},
}


def set_mesh(axis="dp"):
    """Two rows of ranks, so that each column is a job of two. Returns this rank's place on the axis."""
    width = dist.get_world_size() // 2
    auto.set_mesh(dist.ProcessMesh([list(range(width)), list(range(width, 2 * width))], dim_names=[axis, "mp"]))
    return dist.get_rank() // width


def loop(parts, wrap=lambda *pair: pair, scaler=None):
    """Of each step's two batches, this process takes `parts`."""
    paddle.utils.unique_name.switch()
    model, data = Experts(), Tokens()
    clip = nn.ClipGradByGlobalNorm(0.3)
    model, optimizer = wrap(model, paddle.optimizer.Momentum(0.1, parameters=model.parameters(), grad_clip=clip))
    for step in range(5):
        for part in parts:
            loss = model(**{name: paddle.to_tensor(row[None]) for name, row in data[2 * step + part].items()})[0]
            (scaler.scale(loss / len(parts)) if scaler else loss / len(parts)).backward()
        if len(parts) == 1:
            dist.all_reduce(loss.detach())  # users log this, between the backward pass and the step
        (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
        optimizer.clear_grad()
    return {param.name: param.numpy() for param in model.parameters()} | state(optimizer)


def with_config(config, folder, scaled=False):
    part = set_mesh((config or {}).get("sharding_mesh_dim", "dp"))
    scaler = paddle.amp.GradScaler(init_loss_scaling=64.0, use_dynamic_loss_scaling=False) if scaled else None
    return loop([part], partial(sharded_data_parallel, config=config), scaler)


def without_an_optimizer(folder):
    return loop([set_mesh()], lambda model, optimizer: (sharded_data_parallel(model)[0], optimizer))


def refusal(config, folder, mesh=True):
    if mesh:
        set_mesh()
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r".") as error:
        # Only the last rank has the mistake.
        sharded_data_parallel(
            model, paddle.optimizer.SGD(parameters=model.parameters()), config if dist.get_rank() == 3 else None
        )
    return str(error.value)


def distributed_tensors(folder=None, partial_gradient=False):
    """A weight that is split over mp. Without a folder, the same on one rank."""
    paddle.seed(0)
    model, batches = nn.Linear(4, 6), paddle.rand([3, 2, 5, 4])
    if folder:
        part, mesh = set_mesh(), auto.get_mesh()
        model.weight = dist.shard_tensor(model.weight, mesh, [dist.Replicate(), dist.Shard(1)])
        model.bias = dist.shard_tensor(model.bias, mesh, [dist.Replicate(), dist.Shard(0)])
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5))
    if folder:
        sharded_data_parallel(model, optimizer)
    for batch in batches:
        inputs = batch.reshape([10, 4])
        if folder:
            inputs = (
                dist.shard_tensor(inputs, mesh, [dist.Shard(0), dist.Replicate()]) if partial_gradient else batch[part]
            )
        (model(inputs).square().sum() / inputs.shape[0]).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert not folder or model.weight.placements == [dist.Replicate(), dist.Shard(1)]
    return {"weight": model.weight.numpy(), "bias": model.bias.numpy()}


def scenarios(ranks, device):
    if device == "npu":  # the scaler is off on the CPU
        return {level: partial(with_config, {"sharding_level": level}, scaled=True) for level in "0123"}
    return {
        "no global mesh": partial(refusal, None, mesh=False),
        **{name: partial(refusal, config) for name, config in REFUSALS.items()},
        **{name: partial(with_config, config) for name, config in CONFIGS.items()},
        "replicate": distributed_tensors,
        "partial": partial(distributed_tensors, partial_gradient=True),
        "no optimizer": without_an_optimizer,
    }


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job("tests.parallel.test_plain_loop", 4, "cpu", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [*CONFIGS, "no optimizer"])
def test_ranks_train_as_one(job, name):
    assert_as_one_rank(job[name], loop([0, 1]))


def test_with_a_loss_scaler(npu, tmp_path):
    job = Job("tests.parallel.test_plain_loop", 2, "npu", tmp_path)
    for level in "0123":
        assert_as_one_rank(job[level], loop([0, 1]))


@pytest.mark.parametrize("name", ["replicate", "partial"])
def test_distributed_tensors(job, name):
    for result in job[name]:
        assert_close(result, distributed_tensors(), 1e-4)


@pytest.mark.parametrize("cause", ["no global mesh", *REFUSALS])
def test_bad_input_is_an_error_on_every_rank(job, cause):
    assert all(cause in message for message in job[cause])
