"""`sharded_data_parallel` on four ranks."""

from functools import partial

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet import auto

from tests.processes.jobs import Job
from tests.support import Tokens, assert_as_one_rank, assert_close, state
from tests.support.models import Experts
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


def loop(parts, wrap=lambda *pair: pair, scaler=None, look_ahead=False):
    """Of each step's two batches, this process takes `parts`."""
    paddle.utils.unique_name.switch()
    model, data = Experts(), Tokens()
    clip = nn.ClipGradByGlobalNorm(0.3)
    inner = paddle.optimizer.Momentum(0.1, parameters=model.parameters(), grad_clip=clip)
    model, optimizer = wrap(model, paddle.incubate.LookAhead(inner, k=2) if look_ahead else inner)
    for step in range(5):
        for part in parts:
            loss = model(**{name: paddle.to_tensor(row[None]) for name, row in data[2 * step + part].items()})[0]
            (scaler.scale(loss / len(parts)) if scaler else loss / len(parts)).backward()
        if len(parts) == 1:
            dist.all_reduce(loss.detach())  # users log this, between the backward pass and the step
        (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
        optimizer.clear_grad()
    return {param.name: param.numpy() for param in model.parameters()} | state(inner)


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


class Awkward(nn.Layer):
    """Has batch norm, a parameter that only some passes use, and a loop of passes that differs between ranks."""

    def __init__(self):
        paddle.seed(1)
        super().__init__()
        self.first, self.second = (self.create_parameter([4, 4]) for _ in range(2))
        self.norm, self.late = nn.BatchNorm1D(4), nn.Linear(4, 4)
        self.late.weight.stop_gradient = True
        self.first.register_hook(lambda gradient: gradient * 0.5)

    def forward(self, x, both=True):
        hidden = self.late(self.norm(x)) @ self.first
        # Without the offset, the gradient of the norm's bias would be zero but for rounding.
        return ((hidden @ self.second if both else hidden) - 1).square().mean()

    def generate(self, passes):
        with paddle.no_grad():
            return sum(self(paddle.ones([2, 4])) for _ in range(passes))


def awkward(level, folder):
    set_mesh()
    paddle.utils.unique_name.switch()
    model = Awkward()
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    sharded_data_parallel(model, optimizer, {"sharding_level": level})
    kept = []
    model.second.register_hook(lambda gradient: kept.append(gradient) or gradient * 3)
    for step in range(3):
        if step == 2:
            model.late.weight.stop_gradient = False
            sharded_data_parallel(model, optimizer, {"sharding_level": level})
        for both in (False, True):
            loss = model(paddle.rand([5, 4]), both)
            loss.backward(retain_graph=True)
            loss.backward()
        optimizer.step()
        model.clear_gradients()
    assert all(gradient.abs().sum() > 0 for gradient in kept)
    model.eval()
    dist.all_reduce(model.generate(1 + dist.get_rank()))
    return {name: value.numpy() for name, value in model.state_dict().items()}


def different_order(folder):
    set_mesh()
    model = Awkward()
    params = model.parameters()[:: -1 if dist.get_rank() >= 2 else 1]
    with pytest.raises(ValueError, match=r"options differ: rank 0 has first\[4, 4\]"):
        sharded_data_parallel(model, paddle.optimizer.SGD(0.1, params))
    return True


def look_ahead(level, folder):
    return loop([set_mesh()], partial(sharded_data_parallel, config={"sharding_level": level}), look_ahead=True)


def look_ahead_refused(folder):
    with pytest.raises(ValueError, match="LookAhead works on whole weights"):
        look_ahead(3, folder)
    return True


def with_shard_optimizer(first, folder):
    def wrap(model, _):
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())  # shard_optimizer does not take Momentum
        model, optimizer = sharded_data_parallel(model, dist.shard_optimizer(optimizer) if first else optimizer)
        return model, dist.shard_optimizer(optimizer)

    with pytest.raises(ValueError, match="shard_optimizer updates by itself"):
        loop([set_mesh()], wrap)
    return True


def scenarios(ranks, device):
    if device == "npu":  # the scaler is off on the CPU
        return {level: partial(with_config, {"sharding_level": level}, scaled=True) for level in "0123"}
    return {
        "no global mesh": partial(refusal, None, mesh=False),
        **{name: partial(refusal, config) for name, config in REFUSALS.items()},
        **{name: partial(with_config, config) for name, config in CONFIGS.items()},
        **{f"awkward {level}": partial(awkward, level) for level in (0, 2, 3)},
        **{f"look ahead {level}": partial(look_ahead, level) for level in range(3)},
        "look ahead 3": look_ahead_refused,
        **{f"shard_optimizer {first}": partial(with_shard_optimizer, first) for first in (True, False)},
        "different order": different_order,
        "no optimizer": without_an_optimizer,
    }


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job("tests.parallel.test_plain_loop", 4, "cpu", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [*CONFIGS, "no optimizer"])
def test_ranks_train_as_one(job, name):
    assert_as_one_rank(job[name], loop([0, 1]))


@pytest.mark.parametrize("level", [2, 3])
def test_an_awkward_model_trains_as_at_level_0(job, level):
    for found, expected in zip(job[f"awkward {level}"], job["awkward 0"], strict=True):
        assert expected["norm._mean"].all()
        assert_close(found, expected)


def test_look_ahead_works_up_to_level_2(job):
    expected = loop([0, 1], look_ahead=True)
    # Paddle's LookAhead gives a scalar parameter the shape [1]. Stock's velocity follows it, and ours stays a scalar.
    expected["experts_0.w_0_velocity_0"] = expected["experts_0.w_0_velocity_0"].reshape(())
    for level in range(3):
        assert_as_one_rank(job[f"look ahead {level}"], expected)
    assert all(job["look ahead 3"])


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_shard_optimizer_is_refused(job, first):
    assert all(job[f"shard_optimizer {first}"])


def test_parameters_in_a_different_order_are_refused(job):
    assert all(job["different order"])


def test_with_a_loss_scaler(npu, tmp_path):
    job = Job("tests.parallel.test_plain_loop", 2, "npu", tmp_path)
    for level in "0123":
        assert_as_one_rank(job[level], loop([0, 1]))


@pytest.mark.parametrize("cause", ["no global mesh", *REFUSALS])
def test_bad_input_is_an_error_on_every_rank(job, cause):
    assert all(cause in message for message in job[cause])
