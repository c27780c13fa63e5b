"""What the callbacks share: the moments at which the trainer's loop reaches the run."""

from dataclasses import replace

from paddle.nn import Layer

from trainer_plugins.compat import fleet, trainers, versions
from trainer_plugins.compat.callers import Caller
from trainer_plugins.compat.optimizers import AnyOptimizer
from trainer_plugins.compat.scalers import Scaler
from trainer_plugins.compat.trainer_types import Arguments, Control, State
from trainer_plugins.compat.trainers import TrainerCallback
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB, Placement
from trainer_plugins.training.run import Run, configure, run_of, undoing_on_error
from trainer_plugins.training.saving import Saver


class StepCallback(TrainerCallback):
    """Every event may arrive through several callbacks, so each does its work once and then finds it done."""

    def _place(self, placement: Placement, args: Arguments) -> Placement:
        """The placement with this callback's part in it."""
        raise NotImplementedError

    def on_train_begin(
        self,
        args: Arguments,
        state: State,
        control: Control,
        optimizer: AnyOptimizer = None,
        model: Layer | None = None,
        **kwargs: object,
    ) -> None:
        if optimizer is None:
            raise ValueError(f"{type(self).__name__} got no optimizer. Add it to a Trainer, or pass optimizer=.")
        with undoing_on_error(optimizer), versions.naming_versions():
            loop = _known_loop(optimizer, state) or trainers.calling(state)
            run = self._start(args, optimizer, model, loop)
            if run and loop:
                run.use_trainer(loop, trusts_state=getattr(loop.owner, "_has_checked_weights", False))
                Saver(loop.owner, run)

    def _start(self, args: Arguments, optimizer: AnyOptimizer, model: Layer | None, loop: Caller | None) -> Run | None:
        if unverified := [mode for mode in fleet.modes(args, optimizer) if mode not in fleet.VERIFIED]:
            raise ValueError(
                f"{type(self).__name__} does not work with {unverified[0]}. It works with plain data parallelism, "
                f"{', '.join(fleet.VERIFIED)}, and --auto_dp, whose levels 2 and 3 replace stage2 and stage3."
            )
        run = configure(optimizer, lambda placement: self._place(with_common_flags(placement, args), args))
        if model is not None:
            run.use_model(model)
        fleet.let_sync_reach_the_host(optimizer, run.until_the_end, run.placement.bucket_bytes)
        return run

    def on_step_begin(
        self, args: Arguments, state: State, control: Control, optimizer: AnyOptimizer = None, **kwargs: object
    ) -> None:
        # By now every callback has had its say, and no backward pass has run.
        if run := run_of(optimizer):
            with undoing_on_error(optimizer), versions.naming_versions():
                run.prepare()

    def on_optimizer_begin(
        self,
        args: Arguments,
        state: State,
        control: Control,
        optimizer: AnyOptimizer = None,
        scaler: Scaler | None = None,
        **kwargs: object,
    ) -> None:
        if run := run_of(optimizer):
            step = run.prepare()
            if run.loop and self._is_first_in(run.loop):
                step.divide_taken(trainers.late_divisor(run.loop.owner))
            if scaler is not None:
                run.use_scaler(scaler)

    def _is_first_in(self, loop: Caller) -> bool:
        ours = [other for other in loop.owner.callback_handler.callbacks if isinstance(other, StepCallback)]
        return not ours or self is ours[0]

    def on_train_end(
        self, args: Arguments, state: State, control: Control, optimizer: AnyOptimizer = None, **kwargs: object
    ) -> None:
        if run := run_of(optimizer):
            run.finish()


def with_common_flags(placement: Placement, args: Arguments) -> Placement:
    return replace(
        placement,
        default_bucket_mb=getattr(args, "optimizer_bucket_mb", DEFAULT_BUCKET_MB),
        accumulates=getattr(args, "gradient_accumulation_steps", None) != 1,
    )


def _known_loop(optimizer: AnyOptimizer, state: State) -> Caller | None:
    """The loop that an earlier callback has found for this very call of `train`."""
    loop = (run := run_of(optimizer)) and run.loop
    return loop if loop and loop.owner.state is state and loop.is_running() else None
