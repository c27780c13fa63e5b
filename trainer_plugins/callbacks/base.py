"""What the callbacks share: the moments at which the trainer's loop reaches the run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import ClassVar

from paddle.nn import Layer

from trainer_plugins.callbacks import notices, preferences
from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle import optimizers
from trainer_plugins.compat.paddle.callers import Caller
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.compat.paddle.scalers import Scaler
from trainer_plugins.compat.trainers import fleet, trainers
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer, Arguments, Control, State
from trainer_plugins.compat.trainers.trainers import TrainerCallback
from trainer_plugins.foundation import progress
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB, Placement
from trainer_plugins.schedules.order import Order
from trainer_plugins.streaming import placing
from trainer_plugins.training import preemption, reporting
from trainer_plugins.training.run import Run, configure, run_of, undoing_on_error
from trainer_plugins.training.saving import Saver


class StepCallback(TrainerCallback):
    """Every event may arrive through several callbacks, so each does its work once and then finds it done."""

    flag: ClassVar[str]
    _loop: Caller | None = None
    _run: Run | None = None

    def on_init_end(self, args: Arguments, state: State, control: Control, **kwargs: object) -> None:
        progress.follow(args)
        if caller := trainers.calling(state):
            trainers.around_wrapping(caller.owner, partial(wrapping, caller.owner))
            preferences.serve(caller.owner)

    def streams(self, args: Arguments) -> bool:
        """Whether it will keep the weights on the host."""
        return False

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
        progress.follow(args)
        self._loop = _known_loop(optimizer, state) or trainers.calling(state)
        if self._loop and ours(self._loop)[:1] == [self]:
            notices.check(args, {callback.flag for callback in ours(self._loop)})
        self._begin(args, optimizer, model)
        preemption.begin(self._loop)

    def _begin(self, args: Arguments, optimizer: AnyOptimizer, model: Layer | None) -> None:
        with undoing_on_error(optimizer), versions.naming_versions():
            self._run = run = self._start(args, optimizer, model, self._loop)
            if run and self._loop and run.loop is not self._loop:
                trainer = self._loop.owner
                run.use_trainer(self._loop, trusts_state=getattr(trainer, "_has_checked_weights", False))
                reporting.join_the_log(trainer, run)
                run.until_the_end.wrap(trainer.callback_handler, "on_step_begin", partial(_after_all_callbacks, run))
                Order(trainer, run)
                Saver(trainer, run)

    def _current_run(self, args: Arguments, optimizer: AnyOptimizer) -> Run | None:
        """If other code has given the trainer a new optimizer, the flags move on to that one."""
        if not (self._loop and self._run and self._run.loop is self._loop):
            return run_of(optimizer)
        trainer, earlier = self._loop.owner, self._run
        if not optimizers.drives(trainer.optimizer, earlier.optimizer):
            earlier.finish()
            for callback in ours(self._loop):
                callback._loop = self._loop
                callback._begin(args, trainer.optimizer, trainer.model)
            self._run.inherit_from(earlier)
        return self._run

    def _start(self, args: Arguments, optimizer: AnyOptimizer, model: Layer | None, loop: Caller | None) -> Run | None:
        if unverified := [mode for mode in fleet.modes(args, optimizer) if mode not in fleet.VERIFIED]:
            raise ValueError(
                f"{type(self).__name__} does not work with {unverified[0]}. It works with plain data parallelism, "
                f"{', '.join(fleet.VERIFIED)}, and --auto_dp. stage2 and stage3 run as its levels 2 and 3 if a flag of "
                "trainer_plugins is given when the arguments are made."
            )
        run = configure(optimizer, lambda placement: self._place(with_common_flags(placement, args), args), model=model)
        fleet.let_sync_reach_the_host(optimizer, run.until_the_end, run.placement.bucket_bytes)
        return run

    def on_step_begin(
        self, args: Arguments, state: State, control: Control, optimizer: AnyOptimizer = None, **kwargs: object
    ) -> None:
        # By now every callback has had its say, and no backward pass has run.
        if run := self._current_run(args, optimizer):
            with undoing_on_error(run.outer), versions.naming_versions():
                run.prepare()
                if self._loop and self._loop.owner.do_grad_scaling:
                    run.use_scaler(self._loop.owner.scaler)

    def on_optimizer_begin(
        self,
        args: Arguments,
        state: State,
        control: Control,
        optimizer: AnyOptimizer = None,
        scaler: Scaler | None = None,
        **kwargs: object,
    ) -> None:
        if run := self._run if self._loop else run_of(optimizer):
            run.prepare().exchange.finish()
            if scaler is not None:
                run.use_scaler(scaler)

    def on_train_end(
        self, args: Arguments, state: State, control: Control, optimizer: AnyOptimizer = None, **kwargs: object
    ) -> None:
        run, self._run, self._loop = self._run or run_of(optimizer), None, None
        if run and run is run_of(run.optimizer):
            run.finish()
        preemption.end(state)


def _after_all_callbacks(run: Run, on_step_begin: Callable[..., Control], *args: object, **kwargs: object) -> Control:
    """One that comes after ours may unfreeze a parameter, which is in time as long as no pass has run."""
    control = on_step_begin(*args, **kwargs)
    if run.loop and (step := run.active_step()) and step.blueprint.is_outdated():
        run.prepare()
    return control


@contextmanager
def wrapping(trainer: AnyTrainer) -> Iterator[None]:
    """The trainer is about to train, and its `DataParallel` would bring all of a streamed model to the device."""
    found = [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, StepCallback)]
    has_own_ranks = any(callback.flag == "auto_dp" for callback in found)
    if not has_own_ranks and not any(callback.streams(trainer.args) for callback in found):
        placing.to_device(trainer.model)
    with fleet.without_reducer(trainers.stock_class(trainer)) if placing.residency_of(trainer.model) else nullcontext():
        yield


def with_common_flags(placement: Placement, args: Arguments) -> Placement:
    return replace(
        placement,
        default_bucket_mb=getattr(args, "optimizer_bucket_mb", DEFAULT_BUCKET_MB),
        accumulates=getattr(args, "gradient_accumulation_steps", None) != 1,
    )


def ours(loop: Caller) -> list[StepCallback]:
    return [callback for callback in loop.owner.callback_handler.callbacks if isinstance(callback, StepCallback)]


def _known_loop(optimizer: AnyOptimizer, state: State) -> Caller | None:
    """The loop that an earlier callback has found for this very call of `train`."""
    loop = (run := run_of(optimizer)) and run.loop
    return loop if loop and loop.owner.state is state and loop.is_running() else None
