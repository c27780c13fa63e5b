"""Times a copy and a matrix product of the model's own size, which says how well the one can hide the other."""

from collections.abc import Callable
from time import perf_counter

import paddle

from trainer_plugins import dtypes
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.durations import Speeds

_REPEATS, _WIDEST = 3, 4096


def speeds(link: Link, tokens: int, width: int, dtype: str) -> Speeds:
    """It draws no random numbers."""
    width = min(width, _WIDEST)
    inputs, weights = paddle.zeros([tokens, width], dtype), paddle.zeros([width, width], dtype)
    source = link.staging.buffer("probe", width * width, dtype)[: width * width]

    def multiply() -> None:
        paddle.matmul(inputs, weights)
        paddle.device.synchronize()

    copying = fastest(lambda: link.upload([(weights, source)], link.mark()).wait())
    return Speeds(flops=2 * tokens * width**2 / fastest(multiply), link=width**2 * dtypes.itemsize(dtype) / copying)


def fastest(work: Callable[[], object]) -> float:
    """In seconds."""
    times = []
    for _ in range(_REPEATS):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return min(times)
