"""Every optimizer and option gives the stock weights and state."""

import paddle
import pytest
from paddle import optimizer as opt

from tests import emulated_device as emu
from tests.support import assert_close, loops
from tests.support.optimizers import (
    BUCKET,
    EVERY,
    FORMS,
    SOMETIMES,
    WITH_KERNEL,
    clip,
    sparse_run,
)
from trainer_plugins import NpuFlattenCallback, OffloadCallback


@pytest.mark.parametrize("lazy", [1, 2])
@pytest.mark.parametrize(
    ("name", "update"), [(name, "host") for name in WITH_KERNEL] + [(name, "device") for name in EVERY]
)
def test_offloaded_result_is_stock(npu, name, update, lazy):
    expected = loops.run(EVERY[name], **FORMS.get(name, {}))
    emu.reset_counters()
    with emu.lazy(lazy):
        found = loops.run(EVERY[name], [OffloadCallback(update, BUCKET)], **FORMS.get(name, {}))
    assert_close(found, expected)
    assert name == "sgd" or emu.counters()["deferred"] > 0


@pytest.mark.parametrize("name", EVERY)
def test_result_on_the_cpu_is_stock(name):
    form = FORMS.get(name, {})
    assert_close(loops.run(EVERY[name], [OffloadCallback(bucket_mb=BUCKET)], **form), loops.run(EVERY[name], **form))


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("update", ["host", "device"])
def test_idle_parameters_follow_the_stock_rule(npu, update, release):
    settings = {"used": SOMETIMES, "release": release}
    found = loops.run(EVERY["adamw"], [OffloadCallback(update, BUCKET)], **settings)
    assert_close(found, loops.run(EVERY["adamw"], **settings))


@pytest.mark.parametrize("update", ["host", "device"])
@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "float16")])
@pytest.mark.parametrize("master", [True, False])
def test_half_precision(npu, update, dtypes, master):
    def make(params):
        return opt.AdamW(0.01, parameters=params, multi_precision=master, grad_clip=clip())

    found = loops.run(make, [OffloadCallback(update, BUCKET)], dtypes=dtypes)
    assert_close(found, loops.run(make, dtypes=dtypes), 1e-4)


def test_double_precision():
    found = loops.run(EVERY["adamw"], [OffloadCallback("host")], dtypes=["float64"])
    assert_close(found, loops.run(EVERY["adamw"], dtypes=["float64"]), 1e-6)


def test_lr_ratio_scales_the_whole_update(npu):
    """Paddle's CPU operator applies it to the decay alone, so the oracle is the equivalent rate of each parameter."""

    def ratio(param):
        return 1 / (1 + param.ndim)

    def by_rates(params):
        for param in params:
            param.optimize_attr["learning_rate"] = ratio(param)
        return opt.AdamW(0.1, parameters=params)

    def by_ratio(params):
        return opt.AdamW(0.1, parameters=params, lr_ratio=ratio)

    assert_close(loops.run(by_ratio, [OffloadCallback("host", BUCKET)]), loops.run(by_rates))
    assert_close(loops.run(by_ratio, [OffloadCallback("device", BUCKET)]), loops.run(by_ratio))


@pytest.mark.parametrize("update", ["host", "device"])
def test_changes_between_steps_take_effect(npu, update):
    def meddle(step, params, optimizer):
        optimizer.set_lr(0.1 / (step + 2))
        optimizer._weight_decay = 0.1 * step
        params[0].set_value(params[0] * 0.5)
        params[2].stop_gradient = step == 0
        params[4].optimize_attr["learning_rate"] = 2.0 + step
        params[6].need_clip = step == 1
        params[5].stop_gradient = step == 0

    make = EVERY["adamw personal"]
    found = loops.run(make, [OffloadCallback(update, BUCKET)], between=meddle)
    assert_close(found, loops.run(make, between=meddle))


@pytest.mark.parametrize("kind", [opt.Adam, opt.Momentum])
def test_multi_tensor_optimizers(kind):
    def make(params):
        return kind(0.01, parameters=params, use_multi_tensor=True)

    assert_close(loops.run(make, [OffloadCallback(bucket_mb=BUCKET)]), loops.run(make))


def test_look_ahead_gets_its_inner_optimizer_offloaded(npu):
    inner = []

    def make(params):
        inner.append(opt.Adam(0.1, parameters=params))
        return paddle.incubate.LookAhead(inner[-1], k=2)

    form = {"shapes": [(5, 3), (400,)]}
    assert_close(loops.run(make, [OffloadCallback(bucket_mb=BUCKET)], **form), loops.run(make, **form))
    assert all(value.place.is_cpu_place() for value in inner[0].state_dict().values())


@pytest.mark.parametrize("lazy_mode", [False, True])
def test_sparse_gradients(lazy_mode):
    assert_close(sparse_run([OffloadCallback(bucket_mb=BUCKET)], lazy_mode), sparse_run([], lazy_mode))


@pytest.mark.parametrize("callback", [OffloadCallback, NpuFlattenCallback])
def test_transposed_gradients(callback):
    def run(callbacks):
        (param,) = loops.parameters([(4, 6)])
        optimizer = opt.Adam(0.1, parameters=[param], grad_clip=clip())
        loops.begin(optimizer, callbacks)
        for _ in range(2):
            (param.T * paddle.arange(-12.0, 12.0).reshape([6, 4])).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return {"param": loops.array(param)} | loops.state(optimizer)

    assert_close(run([callback()]), run([]))
