"""Device bytes a parameter, on the emulated accelerator with the small Llama."""

import tracemalloc

import numpy as np
import paddle
import pytest

from tests import emulated_device as emu
from tests.support import SMALL, Calls, llama, loops, make_trainer, parameter_count
from trainer_plugins import NpuFlattenCallback

BF16 = {"bf16": True, "fp16_opt_level": "O2"}
BUCKET = 2**18


@pytest.fixture
def measure(npu, tmp_path):
    def measure(resume=None, **flags):
        """The peak over all of `train()`, and the counters of the last step."""
        emu.reset_peak()
        before, last = emu.live_bytes(), {}
        probe = Calls(
            on_optimizer_begin=lambda **_: emu.reset_counters(),
            on_optimizer_end=lambda **_: last.update({name: emu.counters()[name] for name in COUNTERS}),
        )
        settings = {"max_steps": 3, "optimizer_bucket_mb": BUCKET / 2**20, **flags}
        trainer = make_trainer(tmp_path, lambda: llama(SMALL), [probe], **settings)
        emu.reset_peak()
        trainer.train(resume and str(tmp_path / resume))
        count = parameter_count(trainer.model)
        figures = {"peak": (emu.peak_bytes() - before) / count, "parameters": count, **last}
        print(flags, resume, figures)
        return figures

    return measure


COUNTERS = ("h2d_bytes", "d2h_bytes", "largest_copy", "kernels", "host_waits")


def test_the_measure_sees_stock_state(measure):
    assert 16 < measure(**BF16)["peak"] < 16.3


@pytest.mark.parametrize("update", ["host", "device"])
def test_bf16(measure, update):
    figures = measure(offload_optimizer=True, offload_update=update, **BF16)
    assert figures["peak"] <= 4.45
    assert 0 < figures["largest_copy"] <= BUCKET
    if update == "host":
        assert 2 <= figures["h2d_bytes"] / figures["parameters"] <= 2.1
        assert 2 <= figures["d2h_bytes"] / figures["parameters"] <= 2.1


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("update", ["host", "device"])
def test_fp32_while_saving_and_resuming(measure, update, unified):
    flags = {"offload_update": update, "unified_checkpoint": unified, "save_strategy": "steps", "save_steps": 2}
    assert measure(offload_optimizer=True, **flags)["peak"] <= 8.6
    assert measure("checkpoint-2", offload_optimizer=True, **flags)["peak"] <= 8.6


@pytest.mark.parametrize("optim", ["adamw", "adamw_custom"])
def test_working_memory_stays_within_eight_buckets(npu, tmp_path, optim):
    extra = []
    probe = Calls(
        on_optimizer_begin=lambda **_: (emu.reset_peak(), extra.append(-emu.live_bytes())),
        on_optimizer_end=lambda **_: extra.append(extra.pop() + emu.peak_bytes()),
    )
    flags = {"offload_optimizer": True, "offload_update": "device", "optimizer_bucket_mb": BUCKET / 2**20}
    make_trainer(tmp_path, lambda: llama(SMALL), [probe], optim=optim, max_steps=2, **flags).train()
    assert BUCKET < max(extra) <= 8 * BUCKET


@pytest.mark.parametrize("precision", [{}, BF16, {"fp16": True, "fp16_opt_level": "O2", "scale_loss": 8.0}], ids=str)
def test_flattening_launches_a_tenth_of_the_kernels_in_the_same_memory(measure, precision):
    flags = {"optimizer_bucket_mb": 32, "save_strategy": "steps", "save_steps": 2, **precision}
    stock, flat = measure(**flags), measure(flatten_param_grads=True, **flags)
    assert flat["kernels"] <= stock["kernels"] / 10
    assert flat["peak"] <= 1.03 * stock["peak"]
    assert measure("checkpoint-2", flatten_param_grads=True, **flags)["peak"] <= 1.03 * stock["peak"]


def test_flattening_adds_nothing_to_offloads_peak(measure):
    assert measure(offload_optimizer=True, flatten_param_grads=True, **BF16)["peak"] <= 4.45


def flat_step_counters(shapes, scaler=None):
    params = loops.parameters(shapes)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(parameters=params, grad_clip=clip, apply_decay_param_fun=lambda n: n[-1] < "5")
    callback = NpuFlattenCallback()
    loops.begin(optimizer, [callback])
    for step in range(2):
        loops.backward(params, step)
        callback.on_optimizer_begin(None, None, None, optimizer=optimizer, scaler=scaler)
        emu.reset_counters()
        (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
        optimizer.clear_grad()
    print(len(shapes), emu.counters())
    return emu.counters()


def test_kernels_do_not_grow_with_the_number_of_tensors(npu):
    few, many = flat_step_counters([(100, 64)] * 75), flat_step_counters([(10, 64)] * 750)
    assert many["kernels"] <= 2 * few["kernels"]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_flat_step_waits_for_the_device_once(npu, scaled):
    assert flat_step_counters([(10, 64)] * 20, paddle.amp.GradScaler() if scaled else None)["host_waits"] == 1


@pytest.mark.parametrize("more", [{}, {"offload_update": "device", "flatten_param_grads": True}], ids=str)
def test_with_offloaded_gradients_the_device_holds_little_but_weights(measure, more):
    flags = {"offload_optimizer": True, "offload_gradients": True, "gradient_accumulation_steps": 2}
    assert measure(**flags, **more, **BF16)["peak"] <= 2.6


@pytest.mark.parametrize(("steps", "limit"), [(1, 14.5), (2, 16.5)])
def test_host_bytes(npu, tmp_path, steps, limit):
    """NumPy allocates every host buffer, and reports each to tracemalloc."""
    held = []
    flags = {"offload_optimizer": True, "offload_gradients": True, "optimizer_bucket_mb": 0.25, "max_steps": 2, **BF16}

    def count(**_):
        snapshot = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
        held.append(sum(trace.size for trace in snapshot.traces))

    trainer = make_trainer(
        tmp_path, lambda: llama(SMALL), [Calls(on_step_end=count)], gradient_accumulation_steps=steps, **flags
    )
    tracemalloc.start()
    try:
        trainer.train()
    finally:
        tracemalloc.stop()
    print(steps, max(held) / parameter_count(trainer.model))
    assert limit - 0.5 <= max(held) / parameter_count(trainer.model) <= limit


def test_device_memory_is_linear_in_the_ratio(measure):
    none, half, everything = (measure(offload_optimizer=True, offload_ratio=r, **BF16)["peak"] for r in (0, 0.5, 1))
    assert none > 16 > 4.45 > everything
    assert half == pytest.approx((none + everything) / 2, rel=0.05)
