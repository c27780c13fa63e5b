"""Times a matrix product, a copy and a host kernel of the model's own size, to see how well one hides another."""

from collections.abc import Callable
from time import perf_counter

import numpy as np
import paddle

from trainer_plugins.foundation import dtypes
from trainer_plugins.kernels.norm_loop import squared_norms
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.durations import Speeds

_REPEATS, _WIDEST = 3, 4096


def speeds(link: Link, tokens: int, width: int, dtype: str) -> Speeds:
    """It draws no random numbers."""
    link.worker.finish()  # the update of streamed weights would take most of the host's bandwidth
    link.drain()
    width = min(width, _WIDEST)
    inputs, weights = paddle.zeros([tokens, width], dtype), paddle.zeros([width, width], dtype)
    source = link.staging.buffer("probe", width * width, dtype)[: width * width]

    def multiply() -> None:
        paddle.matmul(inputs, weights)
        paddle.device.synchronize()

    copying = fastest(lambda: link.upload([(weights, source)], link.mark()).wait())
    size = width**2 * dtypes.itemsize(dtype)
    rows = source.data_ptr() + np.arange(0, size, size // width)
    reading = fastest(lambda: squared_norms(rows, np.full(width, width), dtype))
    return Speeds(flops=2 * tokens * width**2 / fastest(multiply), link=size / copying, host=size / reading)


def fastest(work: Callable[[], object]) -> float:
    """In seconds."""
    times = []
    for _ in range(_REPEATS):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return min(times)
