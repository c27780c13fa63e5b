"""Device bytes a parameter, on the emulated accelerator with the small Llama."""

import pytest

from tests import emulated_device as emu
from tests.support import SMALL, Calls, llama, make_trainer, parameter_count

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
