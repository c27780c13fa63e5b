"""`--offload_optimizer`."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from paddle.nn import Layer

from trainer_plugins.callbacks.base import StepCallback
from trainer_plugins.compat import collectives, layer_hooks, trainers
from trainer_plugins.compat.callers import Caller
from trainer_plugins.compat.optimizers import AnyOptimizer
from trainer_plugins.compat.trainer_types import Arguments, Control, State
from trainer_plugins.passes import hosting
from trainer_plugins.planning.placement import Offload, Placement
from trainer_plugins.training.run import Run, run_of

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
        parameters: Whether the weights live on the host too, and each layer's come up as it runs. Gradients go along.
        activations: Whether what the backward pass needs waits on the host.
        state_bits: 32, the default, is exact. 16 and 8 round Adam's state, and so change the mathematics.
    """

    flag = "offload_optimizer"

    def __init__(
        self,
        update: str | None = None,
        bucket_mb: float | None = None,
        gradients: bool | None = None,
        directory: str | os.PathLike[str] | None = None,
        ratio: float | None = None,
        parameters: bool | None = None,
        activations: bool | None = None,
        state_bits: int | None = None,
    ) -> None:
        path = _expanded(directory)
        given = {"update": update, "bucket_mb": bucket_mb, "gradients": gradients, "directory": path, "ratio": ratio}
        given |= {"parameters": parameters, "activations": activations, "state_bits": state_bits}
        self._given: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        Offload(**self._given)

    def _place(self, placement: Placement, args: Arguments) -> Placement:
        refuse_rivals(args)
        offload = replace(from_flags(args), **self._given)
        return replace(placement, offload=replace(offload, gradients=offload.gradients or offload.parameters))

    def streams(self, args: Arguments) -> bool:
        return self._given.get("parameters", getattr(args, "offload_parameters", False))

    def _start(self, args: Arguments, optimizer: AnyOptimizer, model: Layer | None, loop: Caller | None) -> Run | None:
        run = super()._start(args, optimizer, model, loop)
        if run and loop and run.placement.offloads_gradients:
            layer_hooks.before_forward(loop.owner.model, partial(_let_go_if_abandoned, run), run.until_the_end)
        if run and loop and run.placement.offloads_parameters and run.link.remote:
            for other in trainers.other_models(loop.owner):
                hosting.to_host(other, [param for param in other.parameters() if param.ndim > 1], run.link)
        return run

    def on_step_begin(
        self, args: Arguments, state: State, control: Control, optimizer: AnyOptimizer = None, **kwargs: object
    ) -> None:
        run = run_of(optimizer)
        if run and run.placement.takes_gradients and not run.parallel and collectives.world_size() > 1:
            flag = "--offload_parameters" if run.placement.offloads_parameters else "--offload_gradients"
            raise ValueError(
                f"{flag} takes the gradients that the trainer's own parallelism has to reduce. "
                f"Use --auto_dp in its place, or remove {flag}."
            )
        super().on_step_begin(args, state, control, optimizer, **kwargs)


def _let_go_if_abandoned(run: Run, *_: object) -> None:
    """After an exception no event says that training is over, and our hooks would take the next trainer's gradients."""
    if not run.parallel and run.loop and not run.loop.is_running():
        run.release_model()


def _expanded(directory: str | os.PathLike[str] | None) -> str | None:
    """No shell has expanded a `~` that is quoted, or that comes from a JSON file."""
    return None if directory is None else os.path.expanduser(directory)


def from_flags(args: Arguments) -> Offload:
    return Offload(
        update=getattr(args, "offload_update", "auto"),
        gradients=getattr(args, "offload_gradients", False),
        directory=_expanded(getattr(args, "offload_dir", None)),
        ratio=getattr(args, "offload_ratio", 1.0),
        parameters=getattr(args, "offload_parameters", False),
        activations=getattr(args, "offload_activations", False),
        state_bits=getattr(args, "offload_state_bits", 32),
    )


def refuse_rivals(args: Arguments) -> None:
    for rival in _RIVALS:
        if getattr(args, rival, False):
            raise ValueError(
                f"--offload_optimizer and --{rival} would both move the optimizer state. Remove --{rival}."
            )
