"""`shard_parameter_casts` and the startup broadcasts, on two CPU ranks that each take half of a batch."""

from functools import partial

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from tests.processes.jobs import Job
from tests.support.programs import Model, Run
from trainer_plugins.static import cast_parameters_in_optimizer, offload_optimizer_state, shard_parameter_casts

ORDERS = {
    "alone": [shard_parameter_casts],
    "offload": [partial(shard_parameter_casts, offload=True), offload_optimizer_state],
    "last": [offload_optimizer_state, cast_parameters_in_optimizer, shard_parameter_casts],
}
SIZE = {"layers": 4}


def momentum(params):
    """Unlike Adam, it shows a gradient that is summed where it should be averaged."""
    return paddle.optimizer.Momentum(0.1, parameters=params, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.05))


FORMS = {"adamw": SIZE, "momentum": {"optimizer": momentum, "half": "bfloat16", **SIZE}}
FORMS["adamax"] = {"optimizer": lambda params: paddle.optimizer.Adamax(0.001, parameters=params), **SIZE}


def held(run):
    """The fp32 bytes in the scope."""
    tensors = [run.scope.find_var(name).get_tensor() for name in run.scope.local_var_names() if name.startswith("w")]
    return sum(np.array(t).nbytes for t in tensors if t._is_initialized() and np.array(t).dtype == np.float32)


def sharded(form, order, folder):
    rank = dist.get_rank()
    rows = slice(2 * rank, 2 * rank + 2)
    model = Model(seed=rank, **FORMS[form]).rewritten(*ORDERS[order])
    once = model.text()
    assert model.rewritten(*ORDERS[order]).text() == once
    run = Run(model)
    losses = run.losses(range(2), rows)
    folder.mkdir(exist_ok=True)  # in Paddle's save, the ranks would race to make it
    run.save(folder / str(rank))
    resumed = Run(Model(seed=5, **FORMS[form]).rewritten(*ORDERS[order])).load(folder / str(rank))
    return {"losses": losses + resumed.losses(range(2, 4), rows), "held": held(run)}


def broadcasts(folder):
    group, first = dist.collective._get_global_group(), {}
    for name in ("dp_group", "mp_group"):
        model = Model(seed=dist.get_rank())
        model.weights[0].is_distributed = True
        scope = (run := Run(model.rewritten(partial(cast_parameters_in_optimizer, **{name: group})))).scope
        names = [f"{weight.name}.half" for weight in run.model.weights[:2]] + [model.gain.name]
        first[name] = [np.array(scope.find_var(name).get_tensor()).tolist() for name in names]
    return first


def scenarios(ranks, device):
    dist.init_parallel_env()
    paddle.enable_static()
    return {f"{f} {o}": partial(sharded, f, o) for f in FORMS for o in ORDERS} | {"broadcasts": broadcasts}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job("tests.static.test_shards", 2, "cpu", tmp_path_factory.mktemp("ranks"), timeout=120)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("form", FORMS)
def test_two_ranks_equal_one_and_each_holds_half(job, form, order):
    paddle.enable_static()
    try:
        plain = Run(Model(**FORMS[form]))
        expected, first, second = plain.losses(), *job[f"{form} {order}"]
        # Each rank rounds its own gradient to half precision.
        np.testing.assert_allclose(np.add(first["losses"], second["losses"]) / 2, expected, rtol=1e-4)
        assert all(0.45 < result["held"] / held(plain) < 0.55 for result in (first, second))
        loaded = Run(Model(seed=5, **FORMS[form])).load(job.folder / f"{form} {order}" / "1")
        np.testing.assert_allclose(loaded.losses(range(2, 4)), expected[2:], rtol=1e-4)
    finally:
        paddle.disable_static()


def test_the_startup_program_broadcasts_before_the_first_cast(job):
    first, second = job["broadcasts"]
    assert first["dp_group"] == second["dp_group"]
    assert [a == b for a, b in zip(first["mp_group"], second["mp_group"], strict=True)] == [False, True, True]
