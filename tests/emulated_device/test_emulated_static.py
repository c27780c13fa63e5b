"""The emulated device trains static programs in half precision, as it does eager models."""

import numpy as np
import paddle
import pytest
from paddle import nn

from tests import emulated_device as emu

pytestmark = pytest.mark.usefixtures("npu")

HALVES = ["float16", "bfloat16"]
ROUNDING = {"float16": 2**-10, "bfloat16": 2**-7}
STEPS = 6
TOKENS = np.arange(12, dtype="int64") % 8
LABELS = (TOKENS * 3 + 1) % 8

OPTIMIZERS = {
    "adamw": lambda **options: paddle.optimizer.AdamW(0.02, **options),
    "momentum": lambda **options: paddle.optimizer.Momentum(0.05, **options),
    "sgd": lambda **options: paddle.optimizer.SGD(0.1, **options),
}
LOSSES = {
    "cross_entropy": nn.functional.cross_entropy,
    "mean_square": lambda logits, labels: nn.functional.mse_loss(
        logits.astype("float32"), nn.functional.one_hot(labels, 8)
    ),
}


def make_model():
    random = np.random.default_rng(0)

    def weight(*shape):
        return nn.initializer.Assign(random.normal(0, 0.3, shape).astype("float32"))

    return nn.Sequential(
        nn.Embedding(8, 16, weight_attr=weight(8, 16)),
        nn.Linear(16, 16, weight(16, 16)),
        nn.GELU(),
        nn.LayerNorm(16),
        nn.Linear(16, 16, weight(16, 16)),
        nn.Tanh(),
        nn.Linear(16, 8, weight(16, 8)),
    )


def eager_losses(dtype, level, optimizer_name, loss_name, master_weight=True, prepare=lambda model: model):
    model = make_model()
    optimizer = OPTIMIZERS[optimizer_name](parameters=model.parameters())
    model, optimizer = paddle.amp.decorate(model, optimizer, level, dtype, master_weight)
    model = prepare(model)
    scaler = paddle.amp.GradScaler(dtype == "float16", init_loss_scaling=128.0)
    losses = []
    for _ in range(STEPS):
        with paddle.amp.auto_cast(level=level, dtype=dtype):
            loss = LOSSES[loss_name](model(paddle.to_tensor(TOKENS)), paddle.to_tensor(LABELS))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        losses.append(loss.astype("float32").item())
    return losses


def static_losses(
    dtype, level, optimizer_name, loss_name, master_weight=True, loss_scale=128.0, decorate=paddle.amp.decorate
):
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(main, startup):
        model = make_model()
        optimizer = OPTIMIZERS[optimizer_name](parameters=model.parameters())
        model, optimizer = decorate(model, optimizer, level, dtype, master_weight)
        tokens, labels = (paddle.static.data(name, [12], "int64") for name in ("tokens", "labels"))
        with paddle.amp.auto_cast(level=level, dtype=dtype):
            loss = LOSSES[loss_name](model(tokens), labels)
        loss = loss.astype("float32")
        if dtype == "float16":
            scaler = paddle.amp.GradScaler(init_loss_scaling=loss_scale)
            scaler.minimize(optimizer, scaler.scale(loss))
        else:
            optimizer.minimize(loss)
        products = [op.result(0).dtype.name for op in main.global_block().ops if op.name() == "pd_op.matmul"]
        assert products == [dtype.upper()] * 3
        return run(main, startup, {"tokens": TOKENS, "labels": LABELS}, loss)


def run(main, startup, feed, loss):
    executor = paddle.static.Executor(paddle.CustomPlace("npu", 0))
    with paddle.static.scope_guard(paddle.static.Scope()):
        executor.run(startup)
        return [executor.run(main, feed, [loss])[0].item() for _ in range(STEPS)]


def assert_trains_alike(losses, expected, dtype):
    assert losses[-1] < 0.8 * losses[0]
    np.testing.assert_allclose(losses, expected, rtol=0, atol=2 * ROUNDING[dtype] * expected[0])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", HALVES)
def test_a_static_program_trains_like_the_eager_model(dtype, level, optimizer, loss):
    case = (dtype, level, optimizer, loss)
    assert_trains_alike(static_losses(*case), eager_losses(*case), dtype)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_static_program_trains_without_master_weights(optimizer):
    case = ("bfloat16", "O2", optimizer, "cross_entropy", False)
    assert_trains_alike(static_losses(*case), eager_losses(*case), "bfloat16")


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_skips_the_update(level):
    losses = static_losses("float16", level, "adamw", "cross_entropy", loss_scale=2.0**40)
    assert np.isfinite(losses[0])
    assert losses == [losses[0]] * STEPS


@pytest.mark.parametrize("dtype", HALVES)
def test_the_static_decorator_trains(dtype):
    def decorate(model, optimizer, level, dtype, _):
        return model, paddle.static.amp.decorate(optimizer, level=level, dtype=dtype, init_loss_scaling=1.0)

    case = (dtype, "O1", "adamw", "cross_entropy")
    assert_trains_alike(static_losses(*case, decorate=decorate), eager_losses(*case), dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_converted_model_trains_like_the_eager_one(dtype):
    case = (dtype, "O2", "adamw", "cross_entropy")
    losses = eager_losses(*case, prepare=lambda model: paddle.jit.to_static(model, full_graph=True))
    assert_trains_alike(losses, eager_losses(*case), dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_fp32_scratch_is_not_device_memory(dtype):
    size = 512
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(main, startup):
        ones = paddle.ones([size, size], dtype)
        corner = paddle.matmul(ones, ones)[0, 0].astype("float32")
        emu.reset_peak()
        before = emu.live_bytes()
        assert run(main, startup, {}, corner) == [size] * STEPS
    assert 2 <= (emu.peak_bytes() - before) / (2 * size**2) < 3  # the factor and the product
