"""The timed mode, on schedules whose time is known on paper. These read the device's bookings, and time no code."""

import time

import paddle
import pytest

from tests import emulated_device as emu
from tests.processes.jobs import Job
from tests.support import timing
from trainer_plugins.compat.paddle import collectives, devices
from trainer_plugins.kernels import add_loop
from trainer_plugins.memory.link import Link

pytestmark = pytest.mark.usefixtures("npu")
SIZE = 64 * 64
# A product takes about an hour, a copy of its weight two and a sum over two ranks four. So nothing real matters.
SPEEDS = {"products": 1, "link_speed": 2, "collectives": 1}


def hours(schedule):
    """Until the kernels' stream is idle."""
    weight, link = paddle.create_parameter([64, 64], "float32"), Link(2**20)
    rows, on_host = paddle.ones([1, 64]), devices.host_zeros(SIZE, "float32")
    with emu.timed(**SPEEDS):
        start = time.perf_counter()
        schedule(lambda: paddle.matmul(rows, weight), lambda: link.upload([(weight, on_host)], link.mark()), weight)
        return (emu.idle_at() - start) / SIZE


def overlapped(product, upload, _):
    transfer = upload()
    product()
    transfer.precede_compute()
    product()


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (lambda product, *_: [product(), product().tanh(), product()], 3),
        (lambda product, *_: (out := product()).backward(paddle.ones_like(out)), 2),
        (lambda product, upload, _: [upload(), product()], 1),
        (lambda product, upload, _: [product(), upload().precede_compute(), product()], 4),
        (lambda product, upload, _: [upload(), upload().precede_compute()], 4),
        (overlapped, 3),
    ],
)
def test_a_schedule_takes_its_time(schedule, expected):
    assert hours(schedule) == pytest.approx(expected, rel=0.01)


def test_a_wait_lasts_until_the_work_is_due():
    weight = paddle.ones([64, 64])
    with emu.timed(products=SIZE / 0.05):
        result, due = paddle.matmul(weight, weight), emu.idle_at()
        result.numpy()
        assert time.perf_counter() >= due - 1e-3


def test_a_slowed_host_kernel_takes_at_least_its_bytes_time():
    into, values = devices.host_zeros(1000, "float32"), devices.host_zeros(1000, "bfloat16")
    with timing.slow_host(10_000 / 0.05):
        start = time.perf_counter()
        add_loop.add(into.data_ptr(), "float32", values.data_ptr(), "bfloat16", 1000, first=False)
        assert time.perf_counter() - start >= 0.05


def scenarios(ranks, device):
    world = collectives.world()
    world.all_reduce(paddle.ones([1]))

    def beside(product, _, weight):
        task = world.start_all_reduce(weight.detach())
        product()
        task.precede_compute()

    def late_peer(product, _, weight):
        for _ in range(2 * world.rank):
            product()
        world.all_reduce(weight.detach())

    def missing_wait(_):
        values = paddle.ones([4])
        task, early = world.start_all_reduce(values), values.sum().item()
        task.precede_compute()
        return early, values.sum().item()

    return {"missing wait": missing_wait, "beside": lambda _: hours(beside), "late peer": lambda _: hours(late_peer)}


def test_collectives(tmp_path):
    job = Job("tests.emulated_device.test_timed_device", 2, "npu", tmp_path, timeout=120)
    assert job["missing wait"] == [(4, 8)] * 2
    assert job["beside"] == pytest.approx([4, 4], rel=0.01)
    assert job["late peer"] == pytest.approx([6, 6], rel=0.01)
