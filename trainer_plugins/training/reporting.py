"""The figures that join the loss in the trainer's log."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from trainer_plugins.compat.paddle import devices
from trainer_plugins.compat.trainers import trainers
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.log import size_text
from trainer_plugins.training.run import Run

_PREFIX = "offload_"


def join_the_log(trainer: AnyTrainer, run: Run) -> None:
    run.until_the_end.wrap(trainer, "log", partial(_log, run))
    for callback in trainer.callback_handler.callbacks:
        if trainers.prints_logs(callback):
            run.until_the_end.wrap(callback, "on_log", _print)


def _print(original: Callable[..., None], *args: object, logs: dict[str, float], **kwargs: Any) -> None:
    """A person gets the step's stall and the peak. Every other reader of the log gets all the figures."""
    if f"{_PREFIX}peak_device_bytes" not in logs:
        return original(*args, logs=logs, **kwargs)
    stall = logs.get(f"{_PREFIX}update_seconds", 0) + logs.get(f"{_PREFIX}wait_seconds", 0)
    shown: dict[str, object] = {name: value for name, value in logs.items() if not name.startswith(_PREFIX)}
    shown["offload_stall"] = f"{stall:.2f} s"
    if peak := logs[f"{_PREFIX}peak_device_bytes"]:
        shown["device_peak"] = size_text(peak)
    if dumper := kwargs.get("metrics_dumper"):
        kwargs["metrics_dumper"] = SimpleNamespace(append=lambda _: dumper.append(logs))
    original(*args, logs=shown, **kwargs)


def _log(run: Run, original: Callable[..., None], logs: dict[str, float], **kwargs: object) -> None:
    """Wraps `Trainer.log`. With `on_log`, the callbacks that report to TensorBoard might come before ours."""
    if "loss" in logs and run.step is not None:
        if run.step.clipper.global_norm is not None:
            logs.setdefault("grad_norm", run.step.clipper.global_norm)
        if run.placement.offload:
            figures = run.link.meter.take() | {"peak_device_bytes": devices.peak_bytes()}
            logs.update({_PREFIX + name: value for name, value in figures.items()})
    original(logs, **kwargs)
