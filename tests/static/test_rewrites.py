"""Rewritten programs are run beside plain ones."""

import pickle
from itertools import permutations

import numpy as np
import paddle
import pytest
from paddle import optimizer as opt

from tests.support.programs import Model, Run, adamw, device_bytes
from trainer_plugins.static import (
    cast_parameters_in_optimizer,
    offload_master_parameters,
    offload_optimizer_state,
    shard_parameter_casts,
)

REWRITES = [offload_optimizer_state, offload_master_parameters, cast_parameters_in_optimizer]
OPTIMIZERS = {
    "adamw": adamw,
    "amsgrad": lambda p: opt.Adam(0.01, beta2=0.5, parameters=p, amsgrad=True),
    "momentum": lambda p: opt.Momentum(0.1, parameters=p),
    "sgd": lambda p: opt.SGD(0.1, p),
    "lamb": lambda p: opt.Lamb(0.01, parameters=p),
    "adamax": lambda p: opt.Adamax(0.01, parameters=p),
}


@pytest.fixture(autouse=True)
def static_mode():
    paddle.enable_static()
    yield
    paddle.disable_static()


def parameter_casts(model):
    """Before the first update."""
    ops = model.main.global_block().ops
    end = next(
        index for index, op in enumerate(ops) if "param" in (op.get_input_names() if "pd_op" in op.name() else [])
    )
    return [
        op
        for op in ops[:end]
        if op.name() == "pd_op.cast"
        and op.operand_source(0).persistable
        and op.operand_source(0).dtype == paddle.float32
    ]


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_rewrite_keeps_every_loss(name, half, device):
    paddle.set_device(device)
    plain = Model(OPTIMIZERS[name], half)
    expected = Run(plain).losses()
    assert len(parameter_casts(plain)) == 6
    for rewrite in REWRITES:
        model = Model(OPTIMIZERS[name], half).rewritten(rewrite)
        assert Run(model).losses() == expected
        (report,) = model.reports
        if rewrite is not offload_optimizer_state:
            assert parameter_casts(model) == []
            assert report.moved == [weight.name for weight in model.weights]
            assert "also reads it in fp32" in report.left[model.gain.name]
        elif name in ("adamw", "amsgrad"):
            assert str(report) == "Rewrote 4 parameters."
        else:
            assert (
                str(report) == f"Rewrote 0 parameters; left 4 because pd_op.{name}_ is not the update of Adam or AdamW."
            )


def test_they_combine_in_any_order_and_twice_changes_nothing(npu):
    expected = Run(Model()).losses()
    for order in permutations(REWRITES):
        model = Model().rewritten(*order)
        once = model.text()
        assert model.rewritten(*order, shard_parameter_casts).text() == once
        assert [report.moved for report in model.reports] == [[]] * 4
        assert Run(model).losses() == expected


def test_device_memory(npu):
    size = {"layers": 24, "width": 128}
    plain, offloaded = (
        device_bytes(Model(half=None, **size)),
        device_bytes(Model(half=None, **size).rewritten(offload_optimizer_state)),
    )
    both = device_bytes(Model(**size).rewritten(offload_optimizer_state, offload_master_parameters))
    print(plain, offloaded, both)
    assert offloaded["resident"] <= plain["resident"] - 7.5
    three_tensors_state = 3 * 8 / 24
    assert offloaded["peak"] <= plain["peak"] - 8 + three_tensors_state
    assert offloaded["startup"] <= offloaded["resident"] + three_tensors_state
    assert both["resident"] <= 2.5


@pytest.mark.parametrize("rewrites", [REWRITES[:1], REWRITES[2:], REWRITES], ids=["state", "casts", "all"])
def test_checkpoints_cross_between_rewritten_and_plain_programs(npu, tmp_path, rewrites):
    plain, rewritten = Run(Model()), Run(Model().rewritten(*rewrites))
    for run, name in ((plain, "plain"), (rewritten, "rewritten")):
        run.losses(range(2))
        run.save(tmp_path / name)
    for suffix in (".pdparams", ".pdopt"):
        with open(tmp_path / f"plain{suffix}", "rb") as first, open(tmp_path / f"rewritten{suffix}", "rb") as second:
            np.testing.assert_equal(pickle.load(first), pickle.load(second))
    expected = plain.losses(range(2, 5))
    assert Run(Model(seed=1)).load(tmp_path / "rewritten").losses(range(2, 5)) == expected
    assert Run(Model(seed=1).rewritten(*rewrites)).load(tmp_path / "plain").losses(range(2, 5)) == expected


def test_gradient_fusion_is_a_read_only_with_offload():
    def fused():
        model = Model()
        with paddle.static.program_guard(model.main):
            paddle.pir.set_insertion_point(model.loss.get_defining_op())
            paddle._C_ops.coalesce_tensor(
                model.weights[:1], paddle.float32, False, False, False, 0.0, True, -1, -1, [], []
            )
        return model

    assert len(fused().rewritten(cast_parameters_in_optimizer).reports[0].moved) == 3
    for rewrites in ([], [cast_parameters_in_optimizer]):
        model = fused().rewritten(*rewrites, offload_master_parameters)
        assert model.reports[-1].left[model.weights[0].name] == "coalesce_tensor also reads it in fp32"


@pytest.mark.parametrize("rewrite", [*REWRITES, shard_parameter_casts])
def test_bad_input_leaves_both_programs_unchanged(rewrite):
    with paddle.pir_utils.OldIrGuard():
        old = paddle.static.Program()
    untrained, model, other = Model(None), Model(), Model(width=8)
    before = untrained.text(), model.text(), other.text()
    with pytest.raises(TypeError, match="old IR"):
        rewrite(old, old)
    with pytest.raises(ValueError, match="has no optimizer"):
        rewrite(untrained.main, untrained.startup)
    for startup in (other.startup, untrained.startup):
        with pytest.raises(ValueError, match="does not belong to the main one"):
            rewrite(model.main, startup)
    with pytest.raises(ValueError, match=f"{model.gain.name} has no owner"):
        shard_parameter_casts(model.main, model.startup, owners={weight.name: 0 for weight in model.weights})
    assert (untrained.text(), model.text(), other.text()) == before
