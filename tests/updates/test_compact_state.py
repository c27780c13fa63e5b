"""`--offload_state_bits` 16 and 8: close to the exact update, without bias, and with checkpoints that lose nothing."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import Trainer as StockTrainer

from tests.processes.jobs import Job
from tests.support import (
    TINY,
    Calls,
    array,
    assert_close,
    llama,
    loops,
    models,
    outcome,
    state,
    train,
    user_code,
    weights,
)
from tests.support.host_bytes import host_bytes
from trainer_plugins import NpuFlattenCallback, OffloadCallback, TrainingArguments
from trainer_plugins.kernels import threads

BITS = pytest.mark.parametrize("bits", [16, 8])
STATE_ERROR = {16: 0.01, 8: 0.12}  # a few roundings, each by at most 2**-7 or 2**-3
SHAPES = [(64, 65), (300,), (70, 1000)]
OPTIMIZERS = {
    "adamw": lambda params: paddle.optimizer.AdamW(
        0.05, parameters=params, multi_precision=True, grad_clip=paddle.nn.ClipGradByGlobalNorm(9.0)
    ),
    "amsgrad": lambda params: paddle.optimizer.Adam(
        0.05, 0.8, 0.5, parameters=params, multi_precision=True, amsgrad=True
    ),
    "penalties": lambda params: paddle.optimizer.Adam(
        0.05,
        parameters=params,
        multi_precision=True,
        weight_decay=paddle.regularizer.L1Decay(0.5),
        grad_clip=paddle.nn.ClipGradByValue(0.7),
    ),
}


@BITS
@pytest.mark.parametrize(
    ("name", "dtype", "device"),
    [
        ("adamw", "float32", "cpu"),
        ("adamw", "bfloat16", "npu"),
        ("amsgrad", "float16", "npu"),
        ("amsgrad", "float32", "npu"),
        ("penalties", "float32", "cpu"),
    ],
)
def test_it_follows_the_stock_update(name, dtype, device, bits):
    paddle.set_device(device)
    job = {"shapes": SHAPES, "dtypes": [dtype], "used": [None, None, [0, 1], None], "release": True, "bucket_mb": 0.1}
    expected, found = (
        loops.run(OPTIMIZERS[name], **job),
        loops.run(OPTIMIZERS[name], [OffloadCallback(state_bits=bits)], **job),
    )
    assert_close(found, expected, STATE_ERROR[bits])
    for index, start in enumerate(map(array, loops.parameters(SHAPES, [dtype]))):
        key = f"p{index}" if dtype == "float32" else f"master of p{index}"
        exact = start.ndim == 1 and dtype == "float32"
        assert_close({key: found[key] - start}, {key: expected[key] - start}, 1e-5 if exact else STATE_ERROR[bits])


class Steps:
    """One parameter under given gradients."""

    def __init__(self, bits, dtype="float32", rate=1e-3, shape=(64, 128)):
        self.param = paddle.create_parameter(shape, dtype, default_initializer=paddle.nn.initializer.Constant(1.0))
        self.optimizer = paddle.optimizer.AdamW(rate, parameters=[self.param], weight_decay=0.0, multi_precision=True)
        loops.begin(self.optimizer, [OffloadCallback(state_bits=bits)])

    def take(self, gradient, count=1):
        self.param.grad = paddle.to_tensor(np.broadcast_to(gradient, self.param.shape), "float32").astype(
            self.param.dtype
        )
        for _ in range(count):
            self.optimizer.step()
        found = state(self.optimizer)
        return [next(value for key, value in found.items() if name in key) for name in ("moment1", "moment2")]


@BITS
def test_a_second_moment_decays(bits):
    steps = Steps(bits)
    _, first = steps.take(1.0)
    _, later = steps.take(0.0, 1000)
    assert later.mean() / first.mean() == pytest.approx(0.999**1000, rel=0.03)


@BITS
def test_updates_below_the_weights_precision_add_up(bits):
    steps = Steps(bits, "bfloat16", rate=2e-6)
    steps.take(1.0, 500)
    (master,) = map(array, steps.optimizer.state_dict()["master_weights"].values())
    assert 1 - master.mean() == pytest.approx(1e-3, rel=0.03)


@BITS
def test_rare_huge_tiny_and_zero_gradients(bits):
    steps, sizes = Steps(bits), np.resize([1e15, 1.0, 1e-3, 1e-12, 1e-25, 0.0, -1e-40], (64, 128))
    sizes[1::2] = np.resize([1.0, 1e-3, 0.0], 128)
    for gradient, count in ((sizes, 1), (0.0, 30), (sizes, 1)):
        before = array(steps.param)
        first, second = steps.take(gradient, count)
        assert (second[first != 0] > 0).all()
        assert np.abs(array(steps.param) - before).max() <= 1.5e-3 * count
    assert (array(steps.param)[sizes == 0] == 1).all()
    assert (array(steps.param)[1::2][sizes[1::2] == 1e-3] < 1 - 3e-3).all()


@BITS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_stays_so_and_spares_its_neighbours(bits, dtype, bad):
    steps, gradient = Steps(bits, dtype), np.ones((64, 128))
    gradient[0, 5] = bad
    steps.take(gradient)
    first, second = steps.take(1.0)
    for values in (first, second, array(steps.param)):
        np.testing.assert_array_equal(np.isfinite(values), np.isfinite(gradient))
    assert first[0, :5] == pytest.approx(0.19, rel=0.2)


@BITS
def test_an_edit_of_a_weight_on_the_host_persists(bits):
    steps = Steps(bits, "bfloat16")
    steps.take(np.random.default_rng(0).normal(size=(64, 128)), 2)
    steps.param.set_value(paddle.zeros_like(steps.param))
    steps.take(1.0)
    assert np.abs(array(steps.param)).max() < 2e-3


BF16 = {"bf16": True, "fp16_opt_level": "O2"}
WIDE = partial(llama, TINY | {"hidden_size": 64, "intermediate_size": 100})
MIXES = [
    {},
    {**BF16, "unified_checkpoint": True, "offload_parameters": True},
    {**BF16, "offload_dir": True, "flatten_param_grads": True},
]


def with_edits(folder, **flags):
    """Edits a weight and another's master after each step, and notes what the counterpart of each then is."""
    seen = {}

    @paddle.no_grad()
    def edit(model, optimizer, state, **_):
        first, second = model.lm_head.weight, model.llama.layers[0].mlp.up_proj.weight
        first.scale_(0.5)
        optimizer.state_dict()["master_weights"][second.name].scale_(1.5)
        optimizer.set_state_dict(optimizer.state_dict())
        seen[f"master {state.global_step}"] = array(optimizer.state_dict()["master_weights"][first.name])
        seen[f"weight {state.global_step}"] = array(second)

    settings = {"model": WIDE, "adam_epsilon": 1e-3, "max_steps": 3, "callbacks": [Calls(on_step_end=edit)], **BF16}
    trainer = train(folder, **settings, **flags)
    return seen | weights(trainer.model)


def test_a_streamed_weight_and_its_master_are_edited_apart(npu, tmp_path):
    expected = with_edits(tmp_path, trainer_class=StockTrainer)
    for flags in ({"offload_state_bits": 16}, {"offload_state_bits": 8, "offload_dir": str(tmp_path)}):
        assert_close(with_edits(tmp_path, offload_parameters=True, **flags), expected, STATE_ERROR[16])


def resumed_and_unbroken(folder, **flags):
    flags |= {"model": WIDE, "save_strategy": "steps", "save_steps": 2, "optimizer_bucket_mb": 0.01}
    flags["offload_dir"] = str(folder.parent) if "offload_dir" in flags else None
    unbroken = outcome(train(folder, **flags))
    return outcome(train(folder / "again", folder / "checkpoint-2", **flags)), unbroken


@BITS
@pytest.mark.parametrize("mix", MIXES, ids=str)
def test_checkpoints(npu, tmp_path, bits, mix):
    resumed, unbroken = resumed_and_unbroken(tmp_path, offload_state_bits=bits, **mix)
    assert_close(resumed, unbroken, 0)
    plain = {name: mix[name] for name in mix if "offload" not in name and "flatten" not in name}
    for own in ({"trainer_class": StockTrainer}, {"offload_state_bits": 24 - bits}):
        other = train(tmp_path / "other", tmp_path / "checkpoint-2", model=WIDE, **plain, **own)
        assert_close(outcome(other), unbroken, 2 * STATE_ERROR[8])


def test_the_number_of_threads_does_not_matter(monkeypatch):
    def run(count):
        monkeypatch.setattr(threads, "thread_count", lambda: count)
        threads._pool.cache_clear()
        return loops.run(
            OPTIMIZERS["adamw"], [OffloadCallback(state_bits=8), NpuFlattenCallback()], shapes=[(700, 999)]
        )

    try:
        assert_close(run(1), run(3), 0)
    finally:
        threads._pool.cache_clear()


@pytest.mark.parametrize("action", user_code.ON_STATE)
def test_edits_of_the_state(action):
    def between(step, params, optimizer):
        user_code.ON_STATE[action](type("Model", (), {"parameters": lambda: params[::-1] * 2}), optimizer)

    job = {"shapes": [(64, 65), (64, 64)], "between": between}
    expected = loops.run(OPTIMIZERS["adamw"], **job)
    assert_close(loops.run(OPTIMIZERS["adamw"], [OffloadCallback(state_bits=16)], **job), expected, STATE_ERROR[16])


@pytest.mark.parametrize(("bits", "limit"), [(16, 10.5), (8, 7.7)])
def test_host_bytes(npu, tmp_path, caplog, bits, limit):
    assert limit - 0.7 <= host_bytes(tmp_path, offload_state_bits=bits)[1] <= limit
    assert "changes the mathematics" in caplog.text


STREAMED = {"offload_parameters": True, "offload_state_bits": 16}


def scenarios(ranks, device):
    flags = {"auto_dp": True, "offload_state_bits": 8, "adam_epsilon": 1e-3, **BF16}
    return {
        str(level): partial(resumed_and_unbroken, auto_dp_sharding_level=level, offload_parameters=level == 2, **flags)
        for level in range(4)
    } | {"edits": partial(with_edits, auto_dp=True, auto_dp_sharding_level=1, **STREAMED)}


def test_on_two_ranks(npu, tmp_path):
    job = Job("tests.updates.test_compact_state", 2, "npu", tmp_path)
    expected = outcome(train(tmp_path, model=WIDE, gradient_accumulation_steps=2, adam_epsilon=1e-3, **BF16))
    for level in "0123":
        for resumed, unbroken in job[level]:
            assert_close(resumed, job[level][0][1], 0)
            assert_close(unbroken, expected, STATE_ERROR[8])
    for found in job["edits"]:
        assert_close(found, with_edits(tmp_path, gradient_accumulation_steps=2), STATE_ERROR[16])


def test_bad_input(tmp_path):
    for flags, cause in (
        ({"offload_state_bits": 4}, "32, 16 or 8"),
        ({"offload_state_bits": 8, "offload_update": "device"}, "Remove"),
    ):
        with pytest.raises(ValueError, match=cause):
            TrainingArguments(str(tmp_path), device="cpu", **flags)
    for optimizer in (models.lamb, models.momentum):
        with pytest.raises(ValueError, match=r"no kernel for (Lamb|Momentum).*Use Adam"):
            train(tmp_path, optimizer=optimizer, offload_state_bits=16)
