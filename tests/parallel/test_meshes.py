"""Models of distributed tensors, beside the same model of dense tensors on one rank with the stock optimizer."""

from functools import cache, partial

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.auto_parallel.api import dtensor_from_local
from paddle.distributed.fleet import auto

from tests import emulated_device as emu
from tests.processes.jobs import Job
from tests.support import assert_close, loops
from trainer_plugins import NpuFlattenCallback, OffloadCallback, sharded_data_parallel

WHOLE, SPLITS = dist.Replicate(), {"up.weight": 1, "up.bias": 0, "down.weight": 0}


class HalfNorm(nn.ClipGradByGlobalNorm):
    def _dygraph_clip(self, pairs):
        return super()._dygraph_clip([(param, gradient * 0.5) for param, gradient in pairs])


OPTIMIZERS = {
    "momentum": lambda p: paddle.optimizer.Momentum(0.1, parameters=p, grad_clip=nn.ClipGradByGlobalNorm(0.5)),
    "adamw": lambda p: paddle.optimizer.AdamW(0.01, parameters=p, grad_clip=nn.ClipGradByGlobalNorm(0.5)),
    "each norm": lambda p: paddle.optimizer.Momentum(0.1, parameters=p, grad_clip=nn.ClipGradByNorm(0.2)),
    "custom clip": lambda p: paddle.optimizer.Momentum(0.1, parameters=p, grad_clip=HalfNorm(0.5)),
    "lamb": lambda p: paddle.optimizer.Lamb(0.01, parameters=p),
}
# `split` says whether parameters are split over mp. The `batch` is a rank's own dense tensor, that tensor marked
# Replicate, or one tensor sharded over dp, which makes gradients Partial. The last two convert dense parameters.
CASES = {
    "replicate": {"optimizer": "momentum", "split": True},
    "partial": {"optimizer": "momentum", "split": True, "batch": "sharded"},
    "converted": {"optimizer": "momentum", "batch": "sharded", "exclude_layer": "norm"},
    "lamb": {"optimizer": "lamb", "batch": "sharded"},
    "custom clip": {"optimizer": "custom clip", "split": True, "batch": "sharded"},
    "offload": {"split": True, "batch": "sharded", "offload": True, "resume": True},
    "each norm": {"optimizer": "each norm", "split": True, "offload": True},
    "marked": {"optimizer": "momentum", "batch": "marked"},
    "marked offload": {"batch": "marked", "offload": True, "resume": True},
}
ON_THE_DEVICE = ["marked", "marked offload"]  # Paddle's CPU build cannot reshard there


def set_mesh():
    auto.set_mesh(dist.ProcessMesh(np.arange(dist.get_world_size()).reshape(2, -1), dim_names=["dp", "mp"]))
    return auto.get_mesh()


def put(values, mesh, batch):
    if mesh is None:
        return paddle.to_tensor(values)
    if batch == "sharded":
        return dist.shard_tensor(values, mesh, [dist.Shard(0), WHOLE])
    own = paddle.to_tensor(np.split(values, 2)[mesh.get_rank_by_dim_and_process_id("dp", dist.get_rank())])
    return dtensor_from_local(own, mesh, [WHOLE, WHOLE]) if batch == "marked" else own


def network(mesh=None):
    paddle.utils.unique_name.switch()
    paddle.seed(0)
    layers = {"up": nn.Linear(4, 6), "tanh": nn.Tanh(), "down": nn.Linear(6, 4), "norm": nn.LayerNorm(4)}
    for path, dim in SPLITS.items() if mesh else ():
        layer, name = path.split(".")
        dense = getattr(layers[layer], name)
        setattr(layers[layer], name, dist.shard_tensor(dense, mesh, [WHOLE, dist.Shard(dim)]))
        getattr(layers[layer], name).name = dense.name
    return nn.Sequential(*layers.items())


def whole(tensor):
    return np.array(dist.unshard_dtensor(tensor) if tensor.is_dist() else tensor)


def run(start=None, optimizer="adamw", split=False, batch="own", resume=False, scaled=False, **config):
    """Without `start`, on one rank."""
    mesh = start and set_mesh()
    model = network(mesh if split else None)
    scaler = paddle.amp.GradScaler(bool(scaled), 64.0, use_dynamic_loss_scaling=False)
    stepper = OPTIMIZERS[optimizer](model.parameters())
    if start:
        start(model, stepper, config)
    adds = batch != "marked"  # Paddle cannot add to a distributed gradient on the emulated device
    for step, passes in enumerate(np.random.default_rng(0).normal(size=(4, 2, 2, 10, 4)).astype("float32")):
        for pair in passes if adds else passes[:1]:
            inputs, targets = (put(values, mesh, batch) for values in pair)
            scaler.scale((model(inputs) - targets).square().sum() / inputs.shape[0]).backward()
        scaler.step(stepper)
        scaler.update()
        stepper.clear_grad(adds and step != 1)
        if start and resume and step in (1, 2):  # from distributed tensors, and then from whole arrays
            saved = {key: value * 1 if step == 1 else whole(value) for key, value in stepper.state_dict().items()}
            for value in stepper.state_dict().values():
                value.zero_()
            stepper.set_state_dict(saved)
    if start and split:
        assert model.up.weight.placements == [WHOLE, dist.Shard(1)]
        if optimizer == "adamw":
            assert stepper.state_dict()["linear_0.w_0_moment1_0"].placements == [WHOLE, dist.Shard(1)]
    return {key: whole(value) for key, value in (model.state_dict() | stepper.state_dict()).items()}


def at_level(level, case, folder):
    def start(model, optimizer, config):
        sharded_data_parallel(model, optimizer, {"sharding_level": level, **config})

    # The stock scaler fails on distributed gradients, which from level 2 on it never sees.
    return run(start, **CASES[case], scaled=level >= 2)


def without_data_parallelism(callback, folder):
    return run(lambda model, optimizer, _: loops.begin(optimizer, [callback()], 0.0001), split=True, batch="sharded")


def look_ahead(folder=None):
    """Each rank along dp runs a layer of its own. Without a `folder`, one rank runs both."""
    paddle.seed(0)
    model = nn.LayerList([nn.Linear(4, 4, bias_attr=False) for _ in range(2)])
    for layer in model if folder else ():
        layer.weight = dist.shard_tensor(layer.weight, set_mesh(), [WHOLE, WHOLE])
    optimizer = paddle.incubate.LookAhead(paddle.optimizer.SGD(0.1, model.parameters()), k=2)
    if folder:
        sharded_data_parallel(model, optimizer)
    used = [model[dist.get_rank() // 2]] if folder else list(model)
    for _ in range(4):
        for layer in used:
            (layer(paddle.ones([2, 4])).square().mean() / len(used)).backward()
        optimizer.step()
        optimizer.clear_grad(False)
    return {name: whole(value) for name, value in model.state_dict().items()}


def collectives_of_a_step(folder):
    mesh, model = set_mesh(), nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    _, optimizer = sharded_data_parallel(model, paddle.optimizer.SGD(0.1, model.parameters()))
    for _ in range(2):
        model(put(np.ones([2, 4], "float32"), mesh, "marked")).sum().backward()
        emu.reset_counters()
        optimizer.step()
        optimizer.clear_grad(False)
    return emu.counters()["collectives"]


def refusal(cause, folder):
    mesh = set_mesh()
    model, place = network(mesh), {"dim_names": ["dp", "mp"]}
    odd = {
        "already sharded along 'dp'": (mesh, [dist.Shard(0), WHOLE]),
        "is split unevenly": (mesh, [WHOLE, dist.Shard(1)]),
        "not on one mesh": (dist.ProcessMesh([[0], [2]], **place), [WHOLE, WHOLE]),
        "whose gradients would be averaged": (dist.ProcessMesh([[0, 2], [1, 3]], **place), [WHOLE, dist.Shard(0)]),
    }
    if cause in odd:
        model.odd = dist.shard_tensor(model.create_parameter([4, 3]), *odd[cause])
    optimizer = OPTIMIZERS["adamw" if cause in odd else "lamb"](model.parameters())
    with pytest.raises(ValueError, match=r".") as error:
        sharded_data_parallel(model, optimizer, {"sharding_level": 1})
    return str(error.value)


REFUSALS = [
    "already sharded along 'dp'",
    "is split unevenly",
    "not on one mesh",
    "whose gradients would be averaged",
    "Lamb cannot update a part of",
]
ALONE = {"offload": partial(OffloadCallback, "device"), "flatten": NpuFlattenCallback}


def scenarios(ranks, device):
    if device == "npu":
        found = {f"{c} {n}": partial(at_level, n, c) for c in ON_THE_DEVICE for n in range(4)}
        return found | {"collectives": collectives_of_a_step}
    found = {f"{case} {level}": partial(at_level, level, case) for case in CASES for level in range(4)}
    found |= {f"{name} alone": partial(without_data_parallelism, kind) for name, kind in ALONE.items()}
    found["look ahead"] = look_ahead
    return found | {cause: partial(refusal, cause) for cause in REFUSALS}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @cache
    def job(device):
        return Job("tests.parallel.test_meshes", 4 if device == "cpu" else 2, device, tmp_path_factory.mktemp("ranks"))

    return job


@pytest.mark.parametrize("level", range(4))
@pytest.mark.parametrize(("device", "case"), [*(("cpu", c) for c in CASES), *(("npu", c) for c in ON_THE_DEVICE)])
def test_ranks_train_as_one(job, device, case, level):
    for found in job(device)[f"{case} {level}"]:
        assert_close(found, run(**CASES[case]), 1e-4)


@pytest.mark.parametrize("name", ALONE)
def test_a_flag_without_data_parallelism(job, name):
    for found in job("cpu")[f"{name} alone"]:
        assert_close(found, run(), 1e-4)


def test_look_ahead_moves_a_layer_that_only_other_ranks_ran(job):
    for found in job("cpu")["look ahead"]:
        assert_close(found, look_ahead(), 1e-4)


def test_collectives_follow_buckets(job):
    """There are 40 tensors. One collective agrees on which have a gradient."""
    assert job("npu")["collectives"] == [2, 2]


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_buckets_cannot_hold_is_refused_on_every_rank(job, cause):
    assert all(cause in message for message in job("cpu")[cause])
