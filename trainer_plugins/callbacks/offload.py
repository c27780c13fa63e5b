"""`--offload_optimizer`."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from paddle.nn import Layer

from trainer_plugins.callbacks import auto_offload
from trainer_plugins.callbacks.base import StepCallback, ours
from trainer_plugins.compat.paddle import collectives, devices
from trainer_plugins.compat.paddle.callers import Caller
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.compat.trainers import trainers
from trainer_plugins.compat.trainers.trainer_types import Arguments, Control, State
from trainer_plugins.hooks import layer_hooks
from trainer_plugins.planning.placement import Offload, Placement, Yielding, expanded
from trainer_plugins.streaming import placing
from trainer_plugins.training import long_sequences
from trainer_plugins.training.auto_fit import AutoFit
from trainer_plugins.training.run import Run, run_of, undoing_on_error
from trainer_plugins.training.trace_file import TraceFile
from trainer_plugins.training.watch import Watch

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
        auto: Whether to measure the first step, and then offload only what the device has no room for.
        device_memory: What `auto` may use of the device, such as "20GB". It implies `auto`.
        frozen_bits: 8 or 4 round the frozen matrices, and so change the mathematics. It implies `parameters`.
        trace: A file to which one step is written, as a Chrome trace that Perfetto opens.
    """

    flag = "offload_optimizer"
    _fit: AutoFit | None = None
    _trying: tuple[Offload, Yielding] | None = None  # the placement that `auto` starts from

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
        auto: bool | None = None,
        device_memory: str | int | None = None,
        frozen_bits: int | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        self._trace = trace
        self._auto, self._budget = auto, auto_offload.budget_of(device_memory)
        path = expanded(directory)
        given = {"update": update, "bucket_mb": bucket_mb, "gradients": gradients, "directory": path, "ratio": ratio}
        given |= {"parameters": parameters, "activations": activations, "state_bits": state_bits}
        given |= {"frozen_bits": frozen_bits}
        self._given: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        Offload(**self._given)

    def _place(self, placement: Placement, args: Arguments) -> Placement:
        refuse_rivals(args)
        room = self._wanted_budget(args) if self._is_auto(args) else None
        offload, yielding = self._trying or (self._asked_for(args), None)
        return replace(placement, offload=offload, room=room, yielding=yielding)

    def _asked_for(self, args: Arguments) -> Offload:
        offload = replace(from_flags(args), **self._given)
        return offload.with_implied()

    def _wanted_budget(self, args: Arguments) -> int | None:
        return self._budget or auto_offload.budget_of(getattr(args, "offload_device_memory", None))

    def _is_auto(self, args: Arguments) -> bool:
        by_flag = getattr(args, "offload_auto", False) or self._wanted_budget(args) is not None
        return by_flag if self._auto is None else self._auto

    def on_init_end(self, args: Arguments, state: State, control: Control, **kwargs: object) -> None:
        super().on_init_end(args, state, control, **kwargs)
        has_activations = self._given.get("activations", getattr(args, "offload_activations", False))
        if (has_activations or self._is_auto(args)) and (caller := trainers.calling(state)):
            long_sequences.serve_evaluations(caller.owner, self)
        asked, model = self._asked_for(args), kwargs.get("model")
        if isinstance(model, Layer) and (asked.directory or asked.frozen_bits):  # a checkpoint may be loaded next
            placing.announce(model, asked.directory)
        if isinstance(model, Layer) and self._is_auto(args):
            auto_offload.before_training(self._wanted_budget(args), model)

    def streams(self, args: Arguments) -> bool:
        may_choose_to = self._is_auto(args) and auto_offload.can_stream(has_own_ranks=False)
        return may_choose_to or self._asked_for(args).parameters

    def _start_auto(self, args: Arguments, optimizer: AnyOptimizer, model: Layer, loop: Caller) -> Run | None:
        def attach(offload: Offload, yielding: Yielding) -> Run | None:
            self._trying = offload, yielding
            try:
                return StepCallback._start(self, args, optimizer, model, loop)
            finally:
                self._trying = None

        given = replace(from_flags(args), **self._given)
        self._fit = auto_offload.begin(given, self._wanted_budget(args), loop, optimizer, attach)
        return self._fit.run if self._fit else None

    def _start(self, args: Arguments, optimizer: AnyOptimizer, model: Layer | None, loop: Caller | None) -> Run | None:
        self._fit = None
        offloads = [one for one in ours(loop) if isinstance(one, OffloadCallback)] if loop else [self]
        chooser = next((one for one in reversed(offloads) if one._is_auto(args)), None)
        if chooser and (loop is None or model is None):
            raise ValueError("--offload_auto watches a Trainer's batches. Add the callback to one, or choose flags.")
        if chooser and chooser is not self:  # a flag and its callback act once
            return None
        trace = _trace_file(args, offloads, loop)
        if chooser and loop and devices.kind() != "cpu":
            run = self._start_auto(args, optimizer, model, loop)
        else:
            run = super()._start(args, optimizer, model, loop)
        if run and loop and (chooser or (run.placement.offload and run.placement.offload.activations)):
            long_sequences.serve(loop.owner, run.until_the_end)
            long_sequences.serve_evaluations(loop.owner, self)
        if run and loop and run.placement.offloads_gradients:
            layer_hooks.before_forward(loop.owner.model, partial(_let_go_if_abandoned, run), run.until_the_end)
        if run and loop and run.placement.offloads_parameters and run.link.remote:
            for other in trainers.other_models(loop.owner):
                placing.stream(other, run.link, run.placement)
        if run and loop and self is (chooser or offloads[-1]):
            Watch(loop, run, trace)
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
        self._current_run(args, optimizer)  # which may begin anew, with another optimizer
        if self._fit:
            with undoing_on_error(self._fit.run.outer):
                self._fit.before_step()
        super().on_step_begin(args, state, control, optimizer, **kwargs)
        if self._fit:
            self._fit.begin_step()

    def on_optimizer_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._fit:
            self._fit.after_backward()
        super().on_optimizer_begin(*args, **kwargs)

    def on_substep_end(self, *args: object, **kwargs: object) -> None:
        if self._fit:
            self._fit.after_backward()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if self._fit:
            self._fit.after_step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        fit, self._fit = self._fit, None
        super().on_train_end(*args, **kwargs)
        if fit:
            fit.after_training()


def _trace_file(args: Arguments, offloads: list[OffloadCallback], loop: Caller | None) -> TraceFile | None:
    paths = [getattr(args, "offload_trace", None), *(callback._trace for callback in offloads)]
    if not (given := [path for path in paths if path is not None]):
        return None
    if loop is None:
        raise ValueError("--offload_trace (trace) follows a Trainer's steps. Add the callback to one, or leave it out.")
    return TraceFile(given[-1], args.process_index)


def _let_go_if_abandoned(run: Run, *_: object) -> None:
    """After an exception no event says that training is over, and our hooks would take the next trainer's gradients."""
    if not run.parallel and run.loop and not run.loop.is_running():
        run.release_model()


def from_flags(args: Arguments) -> Offload:
    auto_offload.budget_of(getattr(args, "offload_device_memory", None))
    return Offload(
        update=getattr(args, "offload_update", "auto"),
        gradients=getattr(args, "offload_gradients", False),
        directory=expanded(getattr(args, "offload_dir", None)),
        ratio=getattr(args, "offload_ratio", 1.0),
        parameters=getattr(args, "offload_parameters", False),
        activations=getattr(args, "offload_activations", False),
        state_bits=getattr(args, "offload_state_bits", 32),
        frozen_bits=getattr(args, "offload_frozen_bits", None),
    )


def refuse_rivals(args: Arguments) -> None:
    for rival in _RIVALS:
        if getattr(args, rival, False):
            raise ValueError(
                f"--offload_optimizer and --{rival} would both move the optimizer state. Remove --{rival}."
            )
