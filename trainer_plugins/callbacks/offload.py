"""`--offload_optimizer`."""

from dataclasses import replace
from typing import Any

from trainer_plugins.callbacks.base import StepCallback
from trainer_plugins.step.options import Offload

_RIVALS = ("offload_optim", "tensorwise_offload_optimizer")


class OffloadCallback(StepCallback):
    """Keeps the optimizer's moments and master weights in host memory.

    An argument that is left out takes the value of its flag.

    Args:
        update: "host" runs a fused kernel on the host, "device" streams the state through the optimizer's own
            operator, and "auto", the default, takes the host wherever a kernel is exact.
        bucket_mb: The most that one transfer moves, in MiB. The default is 32.
    """

    def __init__(self, update: str | None = None, bucket_mb: float | None = None) -> None:
        given: dict[str, Any] = {"update": update, "bucket_mb": bucket_mb}
        self._given = {name: value for name, value in given.items() if value is not None}
        Offload(**self._given)

    def _options(self, args: Any) -> dict[str, Any]:
        refuse_rivals(args)
        return {"offload": replace(from_flags(args), **self._given)}


def from_flags(args: Any) -> Offload:
    return Offload(update=getattr(args, "offload_update", "auto"))


def refuse_rivals(args: Any) -> None:
    for rival in _RIVALS:
        if getattr(args, rival, False):
            raise ValueError(
                f"--offload_optimizer and --{rival} would both move the optimizer state. Remove --{rival}."
            )
