"""The figures that join the loss in the trainer's log."""

from collections.abc import Callable

from trainer_plugins.compat import devices
from trainer_plugins.training.run import Run


def log(run: Run, original: Callable[..., None], logs: dict[str, float], **kwargs: object) -> None:
    """Wraps `Trainer.log`. With `on_log`, the callbacks that report to TensorBoard might come before ours."""
    if "loss" in logs and run.step is not None:
        if run.step.clipper.global_norm is not None:
            logs.setdefault("grad_norm", run.step.clipper.global_norm)
        if run.placement.offload:
            figures = run.link.meter.take() | {"peak_device_bytes": devices.peak_bytes()}
            logs.update({f"offload_{name}": value for name, value in figures.items()})
    original(logs, **kwargs)
