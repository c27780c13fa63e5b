"""The bf16 step over the emulated accelerator's limited link, and each of its three stages alone."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle

from benchmarks.contenders import LEARNING_RATE, WEIGHT_DECAY
from benchmarks.shapes import Shape, count
from tests import emulated_device as emu
from trainer_plugins import OffloadCallback

DTYPE, ELEMENT_BYTES = "bfloat16", 2
WARM_UP_STEPS = 2


def give_the_link_a_core() -> None:
    """A card's copy engines take no core from the update. The link's thread inherits the core of its first copy."""
    *others, last = sorted(os.sched_getaffinity(0))
    paddle.set_device("npu")
    tensor = paddle.ones([1])
    os.sched_setaffinity(0, [last])
    with emu.link(10**9):
        tensor.numpy()
    os.sched_setaffinity(0, others or [last])


def offloaded_step(shapes: list[Shape], device: str, bucket_mb: float | None) -> Callable[[], None]:
    """On the CPU nothing is copied, so the step there is the update alone."""
    paddle.set_device(device)
    start = paddle.nn.initializer.Constant(0.02)
    parameters = [paddle.create_parameter(shape, DTYPE, default_initializer=start) for shape in shapes]
    gradients = {shape: paddle.randn(shape).astype(DTYPE) for shape in set(shapes)}
    for parameter in parameters:
        parameter.grad = gradients[tuple(parameter.shape)]  # copies
    optimizer = paddle.optimizer.AdamW(
        LEARNING_RATE, parameters=parameters, weight_decay=WEIGHT_DECAY, multi_precision=True
    )
    OffloadCallback("host", bucket_mb).on_train_begin(None, None, None, optimizer=optimizer)
    return optimizer.step


def transfer(shapes: list[Shape], to_host: bool) -> Callable[[], None]:
    """Copies a tensor for each shape on a side stream, and waits once."""
    paddle.set_device("npu")
    stream = paddle.device.Stream()
    on_device = {shape: paddle.zeros(shape, DTYPE) for shape in set(shapes)}
    on_host = {shape: tensor.cpu() for shape, tensor in on_device.items()}
    targets, sources = (on_host, on_device) if to_host else (on_device, on_host)

    def run() -> None:
        with paddle.device.stream_guard(stream):
            for shape in shapes:
                targets[shape].copy_(sources[shape], False)
        stream.synchronize()

    return run


def seconds(device: str, work: Callable[[], None]) -> float:
    paddle.set_device(device)
    start = time.perf_counter()
    work()
    if device == "npu":
        paddle.device.synchronize()
    return time.perf_counter() - start


def measure(
    shapes: list[Shape], slowdowns: list[float], rounds: int, bucket_mb: float | None = None
) -> list[dict[str, Any]]:
    """For each slowdown, times a link on which one direction takes that many times as long as the update."""
    shapes = [tuple(shape) for shape in shapes]
    give_the_link_a_core()
    timers = {
        "download": partial(seconds, "npu", transfer(shapes, to_host=True)),
        "update": partial(seconds, "cpu", offloaded_step(shapes, "cpu", bucket_mb)),
        "upload": partial(seconds, "npu", transfer(shapes, to_host=False)),
        "step": partial(seconds, "npu", offloaded_step(shapes, "npu", bucket_mb)),
    }
    for timer in [*timers.values()] * WARM_UP_STEPS:
        timer()
    results = []
    for slowdown in slowdowns:
        update = statistics.median(timers["update"]() for _ in range(3))
        speed = int(count(shapes) * ELEMENT_BYTES / (slowdown * update))
        with emu.link(speed):
            timed = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
        results.append({"bytes_per_second": speed, "threads": len(os.sched_getaffinity(0)), "rounds": timed})
    return results
