"""The emulated device can catch the mistakes that other tests rely on it to catch."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import paddle
import pytest

from tests import emulated_device as emu
from tests.emulated_device.compiler import REPOSITORY

pytestmark = pytest.mark.usefixtures("npu")

MIB = 2**20


def allocate(size):
    return paddle.empty([size], "uint8")


def host_zeros(length):
    return paddle.to_tensor(np.zeros(length, "float32"), place="cpu")


def test_cap_raises_memory_error_even_with_a_cached_block():
    allocate(256 * MIB)
    with emu.capped(emu.live_bytes() + 128 * MIB):
        allocate(MIB)
        with pytest.raises(MemoryError):
            allocate(256 * MIB)
    assert allocate(256 * MIB).place.is_custom_place()
    paddle.device.empty_cache()


def test_peak_and_live_bytes_are_exact_in_each_measurement():
    for size in (8 * MIB, MIB):
        emu.reset_peak()
        before = emu.live_bytes()
        tensor = allocate(size)
        assert emu.live_bytes() == before + size
        del tensor
        assert (emu.live_bytes(), emu.peak_bytes()) == (before, before + size)


@pytest.mark.parametrize(
    ("mode", "on_side_stream", "held_back"), [(0, True, False), (1, False, False), (1, True, True), (2, False, True)]
)
def test_a_missing_wait_gives_wrong_numbers_in_lazy_mode(mode, on_side_stream, held_back):
    source, target = paddle.ones([4]), host_zeros(4)
    stream = paddle.device.Stream() if on_side_stream else paddle.device.current_stream()
    emu.reset_counters()
    with emu.lazy(mode):
        with paddle.device.stream_guard(stream):
            target.copy_(source, False)
        assert target.numpy().sum() == (0 if held_back else 4)
        stream.synchronize()
        assert target.numpy().sum() == 4
    assert emu.counters()["deferred"] == held_back


def test_a_kernel_sees_an_upload_only_after_its_stream_waits_for_it():
    source, target = host_zeros(4), paddle.ones([4])
    side = paddle.device.Stream()
    with emu.lazy(1):
        with paddle.device.stream_guard(side):
            target.copy_(source, False)
        uploaded = side.record_event()
        assert target.sum().item() == 4
        paddle.device.current_stream().wait_event(uploaded)
        assert target.sum().item() == 0


# At this speed a few floats take milliseconds, and ENDLESS floats take an hour.
SLOW = 4000
ENDLESS = 3_600_000


def start_copy(stream, target, source):
    with paddle.device.stream_guard(stream):
        target.copy_(source, False)
    return stream.record_event()


def test_a_copy_on_the_link_arrives_with_nobody_waiting():
    source, target = paddle.ones([40]), host_zeros(40)
    with emu.link(SLOW):
        arrived = start_copy(paddle.device.Stream(), target, source)
        for _ in range(6000):
            if arrived.query():
                break
            time.sleep(0.01)
        assert arrived.query()
        assert target.numpy().sum() == 40


@pytest.mark.parametrize("obstacle", ["none", "direction", "stream", "event"])
def test_a_copy_passes_an_endless_upload_unless_it_has_to_follow_it(obstacle):
    endless = paddle.ones([ENDLESS]), host_zeros(ENDLESS)
    short = (paddle.ones([4]), host_zeros(4)) if obstacle == "direction" else (host_zeros(4), paddle.ones([4]))
    first = paddle.device.Stream()
    second = first if obstacle == "stream" else paddle.device.Stream()
    with emu.link(SLOW):
        uploaded = start_copy(first, *endless)
        if obstacle == "event":
            second.wait_event(uploaded)
        copied = start_copy(second, *short)
        time.sleep(0.1)  # a copy that wrongly went ahead gets the time to arrive
        if obstacle == "none":
            copied.synchronize()
        states = uploaded.query(), first.query(), copied.query(), second.query()
    assert states == (False, False, obstacle == "none", obstacle == "none")
    for target, source in (endless, short):  # leaving the block delivers the rest
        np.testing.assert_array_equal(target.numpy(), source.numpy())


@pytest.mark.parametrize(
    "wait",
    [
        lambda stream, event: event.synchronize(),
        lambda stream, event: stream.synchronize(),
        lambda stream, event: paddle.device.synchronize(),
        lambda stream, event: (paddle.device.current_stream().wait_event(event), paddle.ones([1])),
    ],
    ids=["event", "stream", "device", "kernel"],
)
def test_a_wait_lasts_until_a_chain_of_copies_has_arrived(wait):
    source, middle, target = paddle.to_tensor(np.ones(100, "float32"), place="cpu"), paddle.zeros([100]), host_zeros(4)
    head, up, down = middle._slice(0, 4), paddle.device.Stream(), paddle.device.Stream()
    with emu.link(SLOW):
        uploaded = start_copy(up, middle, source)
        down.wait_event(uploaded)
        downloaded = start_copy(down, target, head)
        wait(down, downloaded)
        assert target.numpy().sum() == 4


def test_a_blocking_copy_outlasts_a_shorter_one_the_other_way():
    source, target, longer = host_zeros(100), paddle.ones([100]), paddle.ones([200])
    arrival = host_zeros(200)
    with emu.link(SLOW):
        uploaded = start_copy(paddle.device.Stream(), target, source)
        arrival.copy_(longer, True)
        assert uploaded.query()
        assert arrival.numpy().sum() == 200


def test_a_link_leaves_no_delay_behind():
    endless, short = (paddle.ones([ENDLESS]), host_zeros(ENDLESS)), (paddle.ones([4]), host_zeros(4))
    stream = paddle.device.Stream()
    with emu.link(SLOW):
        uploaded = start_copy(stream, *endless)
    assert start_copy(stream, *endless).query()
    with emu.link(SLOW):
        stream.wait_event(uploaded)
        copied = start_copy(stream, *short)
        np.testing.assert_array_equal(paddle.ones([40]).numpy(), 1)
        assert copied.query()


LINK_FROM_ENVIRONMENT = """
import os, numpy as np, paddle
paddle.set_device("npu")
source, target = paddle.ones([2**20]), paddle.to_tensor(np.zeros(2**20, "float32"), place="cpu")
target.copy_(source, False)
print(target.numpy().sum(), flush=True)
os._exit(0)
"""


def test_the_command_line_limits_the_link(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(LINK_FROM_ENVIRONMENT)
    command = [sys.executable, "-m", "tests.emulated_device", "--link", "1KB", script]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=120)
    assert result.stdout.splitlines()[-1:] == ["0.0"], result.stderr


@pytest.mark.parametrize("speed", [-1, 0.5, float("inf"), float("nan")])
def test_a_bad_link_speed_is_refused(speed):
    with pytest.raises(ValueError, match="bytes a second"), emu.link(speed):
        pass


def test_counts_kernels_and_copies():
    small, large = host_zeros(100), host_zeros(300)
    device_small, device_large = paddle.ones([100]), paddle.ones([300])
    emu.reset_counters()
    device_small.copy_(small, False)
    large.copy_(device_large + device_large, False)
    assert emu.counters() == {
        "kernels": 1,
        "h2d_copies": 1,
        "h2d_bytes": 400,
        "d2h_copies": 1,
        "d2h_bytes": 1200,
        "largest_copy": 1200,
    }
    assert emu.counters()["host_waits"] == 0


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x.numpy(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x.sum().item(), 1),
        (lambda x: (x.numpy(), x.numpy(), x.numpy()), 3),
        (lambda x: paddle.device.synchronize(), 1),
        (lambda x: paddle.device.current_stream().synchronize(), 1),
        (lambda x: paddle.device.current_stream().record_event().synchronize(), 1),
        (lambda x: paddle.concat([x, x]), 0),
    ],
    ids=["numpy", "cpu", "item", "three reads", "device", "stream", "event", "kernel"],
)
def test_counts_each_host_wait_once(action, waits):
    tensor = paddle.ones([4])
    emu.reset_counters()
    action(tensor)
    assert emu.counters()["host_waits"] == waits


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_half_kernel_rounds_the_fp32_result(dtype):
    paddle.seed(0)
    x, y = paddle.randn([37, 5]).astype(dtype), paddle.randn([5, 11]).astype(dtype)
    expected = paddle.matmul(x.astype("float32"), y.astype("float32")).astype(dtype)
    np.testing.assert_array_equal(paddle.matmul(x, y).numpy(), expected.numpy())


COLLECTIVES = """
import json, paddle, paddle.distributed as dist
from tests import emulated_device as emu

dist.init_parallel_env()
rank = dist.get_rank()
report = {}

def run(name, collective, dtype="float32"):
    buffer = paddle.to_tensor([1.0, 2.0, 3.0, 4.0]).scale(10**rank).astype(dtype)
    emu.reset_counters()
    collective(buffer, buffer._slice(2 * rank, 2 * rank + 2))
    report[name] = [buffer.astype("float32").tolist(), emu.counters()["collective_bytes"]]

run("all_reduce", lambda whole, shard: dist.all_reduce(whole))
run("bf16", lambda whole, shard: dist.all_reduce(whole), "bfloat16")
run("reduce_scatter", lambda whole, shard: dist.stream.reduce_scatter(shard, whole))
run("all_gather", lambda whole, shard: dist.stream.all_gather(whole, shard))
run("broadcast", lambda whole, shard: dist.broadcast(whole, src=1))
print(json.dumps(report))
"""


def test_collectives_in_place_on_two_ranks():
    for rank, result in enumerate(emu.run_ranks(2, ["-c", COLLECTIVES], timeout=120, lazy=1, guard=True)):
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout.splitlines()[-1]) == {
            "all_reduce": [[11, 22, 33, 44], 16],
            "bf16": [[11, 22, 33, 44], 8],
            "reduce_scatter": [[[11, 22, 3, 4], [10, 20, 33, 44]][rank], 8],
            "all_gather": [[1, 2, 30, 40], 8],
            "broadcast": [[10, 20, 30, 40], 16 * rank],
        }


GLOO = """
import paddle, paddle.distributed as dist

dist.init_parallel_env()
total = paddle.to_tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(total.item(), dist.get_backend(), paddle.device.get_all_custom_device_type())
"""


def test_cpu_ranks_use_gloo_without_the_plugin():
    for result in emu.run_ranks(2, ["-c", GLOO], timeout=120, device="cpu"):
        assert result.returncode == 0, result.stderr
        assert result.stdout.splitlines()[-1] == "3 GLOO []"


def test_ranks_are_killed_at_the_time_limit():
    for result in emu.run_ranks(2, ["-c", "import time; time.sleep(600)"], timeout=0.2):
        assert result.returncode == -signal.SIGKILL
        assert "time limit" in result.stderr


def test_a_failed_rank_ends_the_others():
    script = "import os, sys, time; sys.exit(7) if os.environ['PADDLE_TRAINER_ID'] == '1' else time.sleep(600)"
    waiting, failed = emu.run_ranks(2, ["-c", script], timeout=120)
    assert (waiting.returncode, failed.returncode) == (-signal.SIGKILL, 7)
    assert "rank 1 failed" in waiting.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_command_line_turns_the_guard_on(ranks, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import os; os.write(1, os.environ['EMU_GUARD'].encode())")
    command = [sys.executable, "-m", "tests.emulated_device", "--guard", "--ranks", str(ranks), script]
    assert subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=60).stdout == "1" * ranks


@pytest.mark.parametrize("ranks", [1, 2])
def test_command_line_passes_settings_arguments_and_output_through(ranks, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import os, sys; os.write(1, f\"{os.environ['EMU_CAP']} {sys.argv[1:]}\\n\".encode()); exit(1)")
    options = ["--cap", "1.25GiB", "--ranks", str(ranks)]
    command = [sys.executable, "-m", "tests.emulated_device", *options, script, "--lazy", "x"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "1342177280 ['--lazy', 'x']\n" * ranks)
