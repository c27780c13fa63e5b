"""`--offload_optimizer`."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from trainer_plugins.callbacks.base import StepCallback
from trainer_plugins.compat import collectives, devices, trainers
from trainer_plugins.step.attachment import Attachment, attachment_of
from trainer_plugins.step.options import Offload

_RIVALS = ("offload_optim", "tensorwise_offload_optimizer")


class OffloadCallback(StepCallback):
    """Keeps the optimizer's moments and master weights in host memory.

    An argument that is left out takes the value of its flag.

    Args:
        update: "host" runs a fused kernel on the host, "device" streams the state through the optimizer's own
            operator, and "auto", the default, takes the host wherever a kernel is exact.
        bucket_mb: The most that one transfer moves, in MiB. The default is 32.
        gradients: Whether each gradient leaves the device as soon as the backward pass has finished it.
        directory: Keeps the state in scratch files there, not in RAM.
        ratio: The share of the state, by bytes, that is offloaded. The default is 1.
    """

    def __init__(
        self,
        update: str | None = None,
        bucket_mb: float | None = None,
        gradients: bool | None = None,
        directory: str | os.PathLike[str] | None = None,
        ratio: float | None = None,
    ) -> None:
        path = None if directory is None else os.fspath(directory)
        given = {"update": update, "bucket_mb": bucket_mb, "gradients": gradients, "directory": path, "ratio": ratio}
        self._given: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        Offload(**self._given)

    def _options(self, args: Any) -> dict[str, Any]:
        refuse_rivals(args)
        return {"offload": replace(from_flags(args), **self._given)}

    def _start(self, args: Any, state: Any, optimizer: Any, model: Any) -> None:
        super()._start(args, state, optimizer, model)
        attachment, trainer = attachment_of(optimizer), trainers.calling(state)
        assert attachment and attachment.options.offload
        if trainer is None:
            return
        patches = attachment.until_the_end
        # Not `on_log`: the callbacks that report to TensorBoard and the like may come before this one.
        patches.wrap(trainer, "log", partial(_log, attachment))
        if attachment.options.offload.directory:
            trainers.stream_unified_saves(trainer, patches, attachment.options.bucket_bytes)
        if attachment.options.offload.gradients:
            patches.also(model.register_forward_pre_hook(partial(_let_go_if_abandoned, attachment, state)).remove)

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        options = (attachment := attachment_of(optimizer)) and attachment.options
        if options and options.takes_gradients and not options.parallel and collectives.world_size() > 1:
            raise ValueError(
                "--offload_gradients takes the gradients that the trainer's own parallelism has to reduce. "
                "Use --auto_dp in its place, or remove --offload_gradients."
            )
        super().on_step_begin(args, state, control, optimizer, **kwargs)


def _log(attachment: Attachment, original: Callable[..., None], logs: dict[str, float], **kwargs: Any) -> None:
    if "loss" in logs and attachment.step is not None:
        figures = attachment.step.link.meter.take() | {"peak_device_bytes": devices.peak_bytes()}
        logs.update({f"offload_{name}": value for name, value in figures.items()})
    original(logs, **kwargs)


def _let_go_if_abandoned(attachment: Attachment, state: Any, *_: Any) -> None:
    """After an exception no event says that training is over, and our hooks would take the next trainer's gradients."""
    if not attachment.options.parallel and trainers.calling(state) is None:
        attachment.release_model()


def from_flags(args: Any) -> Offload:
    return Offload(
        update=getattr(args, "offload_update", "auto"),
        gradients=getattr(args, "offload_gradients", False),
        directory=getattr(args, "offload_dir", None),
        ratio=getattr(args, "offload_ratio", 1.0),
    )


def refuse_rivals(args: Any) -> None:
    for rival in _RIVALS:
        if getattr(args, rival, False):
            raise ValueError(
                f"--offload_optimizer and --{rival} would both move the optimizer state. Remove --{rival}."
            )
