"""Programs as Paddle's own mixed precision, `dist.to_static` and the trainer's `--to_static` make them."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

from tests import emulated_device as emu
from tests.support import assert_close, outcome, train
from tests.support.models import Tagger
from tests.support.programs import Run, adamw
from trainer_plugins.static import offload_master_parameters, offload_optimizer_state, rewrite_dist_model


def network():
    random = np.random.default_rng(0)

    def linear(name):
        first = nn.initializer.Assign(random.normal(size=(32, 32)).astype("float32") / 6)
        return nn.Linear(32, 32, paddle.ParamAttr(name, first), bias_attr=False)

    return nn.Sequential(linear("w0"), nn.Tanh(), linear("w1"), nn.LayerNorm(32), linear("w2"))


def mixed_precision(level, dtype):
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        model = network()
        model, optimizer = paddle.amp.decorate(model, adamw(model.parameters()), level, dtype)
        with paddle.amp.auto_cast(level=level, dtype=dtype):
            loss = (model(paddle.static.data("x", [4, 32])).astype("float32") - 1).square().mean()
        if dtype == "float16":  # the first steps overflow
            scaler = paddle.amp.GradScaler(init_loss_scaling=2.0**19)
            scaler.minimize(optimizer, scaler.scale(loss))
        else:
            optimizer.minimize(loss)
    return SimpleNamespace(main=main, startup=startup, loss=loss, width=32)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_mixed_precision(npu, level, dtype):
    with paddle.pir_utils.IrGuard():
        expected = Run(mixed_precision(level, dtype)).losses([0] * 8)
        model = mixed_precision(level, dtype)
        offload_optimizer_state(model.main, model.startup)
        assert {"w0", "w1", "w2"} <= set(offload_master_parameters(model.main, model.startup).moved)
        assert Run(model).losses([0] * 8) == expected
    assert expected[-1] < expected[0]


class HalfWeights(nn.Layer):
    def __init__(self):
        super().__init__()
        first = nn.initializer.Assign(np.random.default_rng(0).normal(size=(128, 128)).astype("float32") / 11)
        self.weight = self.create_parameter([128, 128], default_initializer=first)

    def forward(self, x):
        return x @ self.weight.astype("float16").astype("float32")


def dist_model_run(*rewrites):
    paddle.utils.unique_name.switch()
    with paddle.static.scope_guard(paddle.static.Scope()):
        emu.reset_peak()
        before, layer = emu.live_bytes(), HalfWeights()
        mesh = dist.ProcessMesh([0], dim_names=["dp"])
        layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Replicate()])
        x, y = (dist.shard_tensor(paddle.full([2, 128], value), mesh, [dist.Replicate()]) for value in (0.5, 1.0))
        specs = [[paddle.static.InputSpec([2, 128], "float32", name)] for name in ("x", "y")]
        model = dist.to_static(layer, None, nn.MSELoss(), adamw(layer.parameters()), input_spec=specs)
        reports = rewrite_dist_model(model, *rewrites) if rewrites else model.train()
        losses = [model(x, y).item() for _ in range(3)]
        emu.reset_peak()
        resident = (emu.live_bytes() - before) / 128**2
        model.eval()
        return [*losses, model(x, y).item()], resident, reports


def test_a_model_from_dist_to_static(npu):
    expected, resident, _ = dist_model_run()
    losses, rewritten, reports = dist_model_run(offload_optimizer_state, offload_master_parameters)
    assert losses == expected
    assert [len(report.moved) for report in reports] == [1, 1]
    assert rewritten <= 2.5 < 12 <= resident


@pytest.mark.parametrize(
    "flags",
    [
        {"flatten_param_grads": True},
        {"offload_optimizer": True, "offload_update": "device"},
        {"offload_optimizer": True, "offload_gradients": True, "flatten_param_grads": True, "offload_ratio": 0.5},
    ],
    ids=str,
)
def test_the_trainers_to_static(npu, tmp_path, flags):
    common = {"model": Tagger, "to_static": True, "gradient_accumulation_steps": 2}
    on_disk = {"offload_dir": str(tmp_path)} if "offload_ratio" in flags else {}
    assert_close(outcome(train(tmp_path, **common, **flags, **on_disk)), outcome(train(tmp_path, **common)))


def test_the_package_can_be_imported_in_static_mode():
    code = "import paddle; paddle.enable_static(); import trainer_plugins.static; assert not paddle.in_dynamic_mode()"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
