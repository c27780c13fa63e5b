"""Faults that only a card, a cluster or a container shows, on the emulated device and on fakes of the interfaces."""

import gc
import mmap
import os
from types import SimpleNamespace

import joblib
import numba
import numpy as np
import paddle
import psutil
import pytest

from tests import emulated_device as emu
from tests.support import SMALL, Calls, assert_close, llama, loops, make_trainer, parameter_count, train
from trainer_plugins import NpuFlattenCallback, OffloadCallback
from trainer_plugins.compat.paddle import probes, scalers, tensors
from trainer_plugins.foundation import host_limits
from trainer_plugins.kernels import threads
from trainer_plugins.memory import host_memory, scratch
from trainer_plugins.memory.host_memory import Copied, Pins

BF16 = {"bf16": True, "fp16_opt_level": "O2"}


def test_thousands_of_operands_are_all_unscaled(npu):
    gradients, scale = [paddle.ones([1]) for _ in range(6200)], paddle.full([1], 4.0)
    paddle._C_ops.check_finite_and_unscale_(gradients, scale)
    assert paddle.concat(gradients).min() == 1  # as on CUDA
    gradients[-1] = paddle.full([1], np.inf)
    assert any(scalers.unscale(gradients, scale))
    assert paddle.concat(gradients[:-1]).max() == 0.25


class Driver:
    """Like CUDA's, it locks whole pages, each once, and only so many."""

    def __init__(self, capacity):
        self.capacity, self.locked = capacity, {}

    def lock(self, address, size):
        assert address % mmap.PAGESIZE == size % mmap.PAGESIZE == 0
        assert all(start + length <= address or address + size <= start for start, length in self.locked.items())
        if fits := sum(self.locked.values()) + size <= self.capacity:
            self.locked[address] = size
        return fits

    def unlock(self, address):
        del self.locked[address]


def pinning(monkeypatch, limit, capacity=np.inf):
    monkeypatch.setattr(host_memory, "_pins", [Pins(driver := Driver(capacity), limit)])
    return driver


@pytest.mark.parametrize(
    ("flags", "pinned"), [({}, 0), ({"offload_gradients": True}, 2), ({"offload_update": "device"}, 12)], ids=str
)
def test_only_what_is_copied_is_pinned(npu, tmp_path, monkeypatch, flags, pinned):
    driver, seen = pinning(monkeypatch, 2**40), []
    look = Calls(on_step_end=lambda **_: seen.append(sum(driver.locked.values())))
    flags = {"offload_optimizer": True, "optimizer_bucket_mb": 0.25, "max_steps": 1, **BF16, **flags}
    count = parameter_count(train(tmp_path, model=lambda: llama(SMALL), callbacks=[look], **flags).model)
    assert pinned < seen[0] / count < pinned + 0.25
    gc.collect()
    assert not driver.locked


@pytest.mark.parametrize("by_driver", [False, True])
def test_pinning_keeps_to_its_limit(monkeypatch, caplog, by_driver):
    room = 4 * mmap.PAGESIZE
    driver = pinning(monkeypatch, 2**40, room) if by_driver else pinning(monkeypatch, room)
    buffers = host_memory.zeros([1] * 6, "float32", Copied.EACH_STEP)
    assert list(driver.locked) == [buffer.data_ptr() for buffer in buffers[:4]]
    assert caplog.text.count("going on unpinned") == 1


def test_what_is_copied_most_is_pinned_first(monkeypatch):
    driver = pinning(monkeypatch, 4 * mmap.PAGESIZE)
    buffers = [
        host_memory.zeros([1] * 3, "float32", c) for c in (Copied.EACH_STEP, Copied.EACH_BUCKET, Copied.EACH_STEP)
    ]
    assert driver.locked.keys() == {buffer.data_ptr() for buffer in (buffers[0][2], *buffers[1])}


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_the_host_update_follows_ascends_operator(npu, kind):
    def make(params):
        ratio = {"lr_ratio": lambda _: 0.5} if kind == "AdamW" else {}
        return getattr(paddle.optimizer, kind)(0.1, epsilon=0.1, parameters=params, **ratio)

    usual = loops.run(make)
    probes.adam_form.cache_clear()
    with emu.ascend():
        expected, found = loops.run(make), loops.run(make, [OffloadCallback("host")])
    probes.adam_form.cache_clear()
    assert np.abs(expected["p0"] - usual["p0"]).max() > 0.01
    assert_close(found, expected)


def test_a_forked_child_holds_no_copy_of_the_state(npu):
    params = loops.parameters([(2048, 2048)])
    optimizer = paddle.optimizer.AdamW(parameters=params)
    loops.begin(optimizer, [OffloadCallback(), NpuFlattenCallback()])
    loops.backward(params, 0)
    optimizer.step()
    state = [value for value in optimizer.state_dict().values() if value.ndim == 2]
    wake, tell = os.pipe()
    if not (child := os.fork()):
        os.read(wake, 1)
        is_readable = tensors.as_array(state[0]).any()
        state.clear()
        os._exit(int(not is_readable))
    addresses = [value.data_ptr() for value in state]
    optimizer.step()
    private = 0
    for area in psutil.Process(child).memory_maps(grouped=False):
        start, end = (int(part, 16) for part in area.addr.split("-"))
        private += area.private_dirty * any(start <= address < end for address in addresses)
    os.write(tell, b"!")
    assert (os.waitpid(child, 0)[1], private) == (0, 0)


@pytest.mark.parametrize(
    ("own", "launcher", "quota", "ranks", "expected"),
    [(128, 128, 8, 1, 8), (128, 128, 8, 4, 2), (16, 128, 999, 8, 16), (64, 128, 999, 8, 16), (8, 8, 999, 4, 2)],
)
def test_threads_follow_quotas_and_bindings(monkeypatch, own, launcher, quota, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(launcher if process else own)))
    monkeypatch.setattr(joblib, "cpu_count", lambda: min(own, quota))
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", str(ranks))
    assert host_limits.thread_count() == expected


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/job", {"pod/memory.max": 9000, "pod/memory.current": 5000, "pod/memory.stat": "inactive_file 96"}),
        (
            "4:memory:/elsewhere",
            {"memory/memory.limit_in_bytes": 9000, "memory/memory.usage_in_bytes": 4904, "memory/memory.stat": ""},
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, files):
    for name, text in (files | {"own": line, "pod/job/memory.max": "max"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(host_limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_limits, "OWN_CGROUPS", tmp_path / "own")
    with pytest.raises(MemoryError, match=r"4\.00 KiB is available"):
        train(tmp_path, offload_optimizer=True)


def test_a_kernel_compiles_with_nowhere_to_cache_it(monkeypatch):
    def double(value):
        return 2 * value

    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(double)
    assert threads.kernel()(double)(4) == 8


def test_a_directory_in_ram_gets_a_warning(tmp_path, monkeypatch, caplog):
    mounts = [SimpleNamespace(mountpoint=str(tmp_path), fstype="tmpfs"), SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    train(tmp_path, offload_dir=str(tmp_path / "state"), max_steps=1)
    assert caplog.text.count("is in RAM") == 1
    assert not host_limits.is_in_memory(str(tmp_path.parent))


def test_the_disk_needs_room_for_every_rank_of_the_machine(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path, offload_dir=str(tmp_path))
    state = 8 * parameter_count(trainer.model)
    monkeypatch.setattr(scratch.shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * state))
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", "4")
    with pytest.raises(OSError, match=f"needs {4 * state:,} bytes"):
        trainer.train()


def test_the_profiler_shows_each_stage(npu, tmp_path):
    path = tmp_path / "trace.json"
    with paddle.profiler.Profiler(
        targets=[paddle.profiler.ProfilerTarget.CPU], on_trace_ready=lambda p: p.export(str(path))
    ):
        train(tmp_path, offload_gradients=True, max_steps=1)
    trace = path.read_text()
    assert all(f"trainer_plugins: {stage}" in trace for stage in ("send gradient", "clip", "update"))


SLOW_EXIT = """
import ctypes, os, sys, time
from pathlib import Path

libc, signal = ctypes.CDLL(None), Path(sys.argv[1])
if os.environ["PADDLE_TRAINER_ID"] == "0":  # these run in reverse, after the destructors of all that is loaded below
    libc.strdup.restype = ctypes.c_void_p
    libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(3), None)
    libc.__cxa_atexit(libc.unlink, ctypes.c_void_p(libc.strdup(bytes(signal))), None)

from trainer_plugins.compat.paddle import collectives

signal.touch()
collectives.world().numbers(0)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(collectives.world().group))  # as a trainer that is never freed does
if collectives.world().rank == 1:
    while signal.exists():
        time.sleep(0.02)
    os._exit(0)
"""


def test_a_peer_may_hang_up_while_the_first_rank_exits(tmp_path):
    ended = emu.run_ranks(2, ["-c", SLOW_EXIT, tmp_path / "running"], 120, device="cpu")
    assert [process.returncode for process in ended] == [0, 0], ended[0].stderr[-2000:]
