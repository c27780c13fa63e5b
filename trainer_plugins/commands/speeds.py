"""What `check` measures of the machine itself, and the work that keeps its card busy."""

import timeit
from collections.abc import Callable
from contextlib import suppress

import paddle

from trainer_plugins.callbacks.offload import OffloadCallback
from trainer_plugins.compat.paddle import devices
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link

_ELEMENTS = 1 << 24
_UPDATE_BYTES = 28  # that an fp32 AdamW step reads and writes for an element
_BALLAST_SECONDS, _LARGEST_BALLAST = 1e-3, 8192


def measure() -> dict[str, float | bool | None]:
    """In bytes a second. The CPU has no link."""
    link = Link(4 * _ELEMENTS)
    found: dict[str, float | bool | None] = dict.fromkeys(("link_up", "link_down", "pinned", "host_update"))
    if link.remote:
        pins = host_memory.pins()
        before = pins.size if pins else 0
        (here,), there = host_memory.zeros([_ELEMENTS], "float32", Copied.EACH_BUCKET), link.zeros(_ELEMENTS, "float32")
        found["link_up"] = 4 * _ELEMENTS / fastest(lambda: link.upload([(there, here)], link.mark()).wait())
        found["link_down"] = 4 * _ELEMENTS / fastest(lambda: link.download([(here, there)], link.mark()).wait())
        found["pinned"] = pins is not None and pins.size > before
    with suppress(Exception):  # the rows of the host update then give the cause
        found["host_update"] = _host_update()
    return found


def fastest(work: Callable[[], object]) -> float:
    """In seconds."""
    return min(timeit.repeat(work, number=1, repeat=3))


def _host_update() -> float:
    with devices.using("cpu"), paddle.utils.unique_name.guard():
        weights = paddle.create_parameter([_ELEMENTS], "float32", default_initializer=paddle.nn.initializer.Constant(1))
        weights.sum().backward()
        optimizer = paddle.optimizer.AdamW(parameters=[weights])
        OffloadCallback().on_train_begin(None, None, None, optimizer=optimizer)
        return _UPDATE_BYTES * _ELEMENTS / fastest(optimizer.step)


class Ballast:
    """Long kernels. Behind them the card lags the host, as in a real job, and a missing wait gives wrong numbers."""

    def __init__(self) -> None:
        self._matrix = paddle.ones([128, 128], "float32") if devices.kind() != "cpu" else None
        while self._matrix is not None and len(self._matrix) < _LARGEST_BALLAST:
            if fastest(self._run) >= _BALLAST_SECONDS:
                break
            self._matrix = paddle.ones([2 * len(self._matrix)] * 2, "float32")

    def _run(self) -> None:
        self.launch()
        paddle.device.synchronize()

    def launch(self, *_: object) -> None:
        if self._matrix is not None:
            with paddle.amp.auto_cast(enable=False):
                paddle.matmul(self._matrix, self._matrix)
