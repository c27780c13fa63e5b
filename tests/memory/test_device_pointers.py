"""The host never touches device memory. One process, in which doing so is fatal, runs this file as a script."""

import ctypes
import json
import os
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from tests import emulated_device as emu
from tests.support import TINY, assert_close, llama, outcome, train
from trainer_plugins.kernels.norm_loop import squared_norms

TOUCHES = {
    "read": lambda address: ctypes.string_at(address, 4),
    "write": lambda address: ctypes.memset(address, 0, 4),
    "kernel": lambda address: squared_norms(np.array([address]), np.array([4]), "float32"),
}
HOST = {"offload_optimizer": True, "offload_update": "host"}
DEVICE = {"offload_optimizer": True, "offload_update": "device"}
BF16 = {"bf16": True, "fp16_opt_level": "O2"}
MODES = {
    "host": HOST,
    "device": DEVICE,
    "gradients": HOST | {"offload_gradients": True},
    "disk": HOST | {"offload_dir": "."},
    "disk-device": DEVICE | {"offload_dir": ".", "offload_gradients": True},
    "ratio": HOST | {"offload_ratio": 0.5},
    "flatten": {"flatten_param_grads": True},
    "bf16-host": HOST | BF16 | {"offload_gradients": True},
    "bf16-flatten": DEVICE | BF16 | {"flatten_param_grads": True},
}
SHORT = {
    "model": lambda: llama(TINY | {"num_hidden_layers": 1}),
    "max_steps": 2,
    "gradient_accumulation_steps": 2,
    "optimizer_bucket_mb": 0.016,
}


def exit_code(touch, tensor):
    """How a copy of this process ends when it touches the tensor's memory."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # Paddle's handler prints a report that would mislead
    try:
        touch(tensor.data_ptr())
        os._exit(0)
    finally:
        os._exit(1)


def main(folder):
    os.chdir(folder)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    paddle.set_device("npu")
    on_device = paddle.ones([4])
    on_host = on_device.cpu()
    TOUCHES["kernel"](on_host.data_ptr())  # compiles it once for all the copies
    codes = {name: [exit_code(touch, on_host), exit_code(touch, on_device)] for name, touch in TOUCHES.items()}
    Path("codes.json").write_text(json.dumps(codes))
    with emu.link(10**9):  # its own thread makes the copy
        np.testing.assert_array_equal(on_device.numpy(), 1)
    for name, flags in {"stock": {}, "bf16-stock": BF16, **MODES}.items():
        unbroken = outcome(train(name, save_strategy="steps", save_steps=1, **SHORT, **flags))
        np.savez(name, **unbroken)
        if name in MODES:
            np.savez(f"{name}-resumed", **outcome(train(name, f"{name}/checkpoint-1", **SHORT, **flags)))


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (result,) = emu.run_ranks(1, ["-m", "tests.memory.test_device_pointers", folder], timeout=300, lazy=1, guard=True)
    assert result.returncode == 0, result.stderr[-6000:]
    return folder


@pytest.mark.parametrize("touch", TOUCHES)
def test_touching_device_memory_is_fatal_and_host_memory_is_not(guarded, touch):
    assert json.loads((guarded / "codes.json").read_text())[touch] == [0, -signal.SIGSEGV]


@pytest.mark.parametrize("mode", MODES)
def test_training_saving_and_resuming_leave_device_memory_to_the_device(guarded, mode):
    def load(name):
        with np.load(guarded / f"{name}.npz") as arrays:
            return dict(arrays)

    stock, tolerance = ("bf16-stock", 2e-2) if "bf16" in MODES[mode] else ("stock", 1e-5)
    assert_close(load(mode), load(stock), tolerance)
    assert_close(load(f"{mode}-resumed"), load(mode), 0)


if __name__ == "__main__":
    main(sys.argv[1])
