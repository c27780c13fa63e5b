"""The device and the ranks that `check` runs on, and what a bug report needs to know about them."""

import gc
import platform
from importlib import metadata
from typing import Any

import paddle

from trainer_plugins.commands import CommandError, speeds
from trainer_plugins.compat.paddle import collectives, devices
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.trainers import trainers

_PACKAGES = ("trainer_plugins", "paddlenlp", "paddleformers", "numba", "numpy")


def start(device: str | None) -> Ranks:
    try:
        paddle.set_device(device or devices.kind())
        paddle.ones([1]).numpy()
    except Exception as error:  # Paddle raises half a dozen types for this
        kinds = sorted({"cpu", *(name.split(":")[0] for name in paddle.device.get_available_device())})
        raise CommandError(
            f"There is no usable device {device or devices.kind()!r}: Paddle {paddle.__version__} sees "
            f"{', '.join(kinds)}. Choose one of those, or install the Paddle build or plugin for the device. "
            f"Paddle says: {' '.join(str(error).split())[:300]}"
        ) from error
    return collectives.world()


def trainer_name() -> str:
    return trainers.Trainer.__module__.partition(".")[0]


def describe(ranks: Ranks) -> dict[str, Any]:
    installed = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    device = devices.kind()
    if device == "gpu":
        device += f" ({paddle.device.cuda.get_device_name()}, CUDA {paddle.version.cuda()})"
    return {
        "versions": {"python": platform.python_version(), "paddle": paddle.__version__, **installed},
        "platform": platform.platform(),
        "trainer": trainer_name(),
        "device": device,
        "ranks": ranks.count,
        "speeds": speeds.measure(),
    }


class Gauge:
    """The most device memory seen at any `read`, beyond what was in use at the start. The CPU has no such figure."""

    def __init__(self) -> None:
        gc.collect()  # an earlier run's tensors sit in reference cycles
        self._start = devices.live_bytes()
        self.most: int | None = None

    def read(self) -> None:
        if devices.kind() != "cpu":
            self.most = max(self.most or 0, devices.live_bytes() - self._start)
