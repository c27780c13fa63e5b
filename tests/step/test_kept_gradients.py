"""On one rank, a gradient that other code keeps, or a view of it, has stock's value whenever it is read."""

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import Trainer as StockTrainer

from tests.support import array, assert_close, loops
from tests.support.user_code import keeps_gradients
from trainer_plugins import NpuFlattenCallback, OffloadCallback

MOMENTS = ["on_step_begin", "on_substep_end", "on_optimizer_begin", "on_step_end"]
MODES = [
    {"offload_optimizer": True},
    {"offload_gradients": True},
    {"offload_parameters": True},
    {"offload_auto": True},
    {"flatten_param_grads": True, "optimizer_bucket_mb": 1},
    {"flatten_param_grads": True, "offload_optimizer": True},
]
MASTER = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
SETTINGS = {
    "zeroed": ({}, 1e-4),
    "released and unscaled": ({"release_grads": True, "fp16": True, "scale_loss": 256.0}, 1e-2),
    "master": (MASTER, 3e-2),
    "master, released": ({**MASTER, "release_grads": True}, 3e-2),
}


@pytest.mark.parametrize(
    ("name", "takes"), [*((name, "on_substep_end") for name in SETTINGS), ("zeroed", "on_step_end")]
)
def test_under_a_trainer(npu, tmp_path, name, takes):
    common, tolerance = SETTINGS[name]
    expected, readings = keeps_gradients(tmp_path, takes, MOMENTS, trainer_class=StockTrainer, **common)
    for flags in MODES:
        print(flags)
        found, own = keeps_gradients(tmp_path, takes, MOMENTS, **common, **flags)
        np.testing.assert_allclose(own, readings, tolerance)
        assert_close(found, expected, tolerance)


@pytest.mark.parametrize("clears", ["optimizer", "parameters", "never"])
def test_in_a_plain_loop_that_edits_them_and_looks_after_the_step(npu, clears):
    def run(callbacks):
        params, scaler = loops.parameters([(7, 5), (300,), (33, 41)]), paddle.amp.GradScaler(init_loss_scaling=4.0)
        optimizer = paddle.optimizer.Momentum(0.1, parameters=params, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
        loops.begin(optimizer, callbacks)
        optimizer.step()
        kept, seen = [], []
        for step in range(3):
            loops.backward(params, step)
            kept += [params[0].grad, params[1].grad.detach()]
            scaler.unscale_(optimizer)
            with paddle.no_grad():
                kept[-1].scale_(3.0)
            scaler.step(optimizer)
            scaler.update()
            seen += map(array, [*kept, params[2].grad])
            if clears == "optimizer":
                optimizer.clear_grad()
            for param in params if clears == "parameters" else ():
                param.clear_gradient()
        return dict(enumerate([*seen, *map(array, [*kept, *params])]))

    expected = run([])
    for callbacks in ([OffloadCallback()], [OffloadCallback(gradients=True)], [NpuFlattenCallback()]):
        print(callbacks)
        assert_close(run(callbacks), expected)
