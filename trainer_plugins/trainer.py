"""The few methods of the trainer that a callback cannot reach."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from paddle.nn import Layer

from trainer_plugins.access import whole
from trainer_plugins.callbacks import stock_sharding
from trainer_plugins.callbacks.auto_dp import AutoDPCallback
from trainer_plugins.callbacks.base import StepCallback, wrapping
from trainer_plugins.callbacks.offload_activations import ActivationsCallback
from trainer_plugins.checkpoint import checkpoints, flex_checkpoints, intact, piecewise, resuming
from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle import callers, collectives, grads
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.compat.trainers import fleet
from trainer_plugins.compat.trainers.trainer_types import Arguments, State
from trainer_plugins.foundation.patches import overriding
from trainer_plugins.training import lack_of_room, preemption, saving
from trainer_plugins.training.run import run_of


class TrainerMixin:
    """Put it before a trainer class: `class MyTrainer(TrainerMixin, SFTTrainer)`. With no flag it changes nothing."""

    args: Arguments
    callback_handler: Any
    model: Layer
    optimizer: AnyOptimizer
    state: State
    _has_checked_weights = False  # of the checkpoint that it resumes from

    def _uses_plugins(self) -> bool:
        return any(isinstance(callback, StepCallback) for callback in self.callback_handler.callbacks)

    def _uses_any_flag(self) -> bool:
        return any(isinstance(one, StepCallback | ActivationsCallback) for one in self.callback_handler.callbacks)

    @overriding
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Resumes straight into host memory. The stock method puts the whole state on the device first."""
        args, load = self.args, super()._load_optimizer_and_scheduler  # type: ignore[misc]
        is_plain = callers.is_stock_method(load) and not (args.use_hybrid_parallel or args.ignore_load_lr_and_optim)
        if checkpoint and self._uses_plugins() and is_plain:
            # Each rank reads the files for itself. Where one cannot, the stock broadcast has to do.
            readable = checkpoints.has_whole_optimizer(Path(checkpoint))
            if all(collectives.of_all_ranks(readable)):
                self._has_checked_weights = True
                return resuming.load_optimizer_to_host(self, Path(checkpoint))
            stock_sharding.refuse_state_in_parts(Path(checkpoint))
        load(checkpoint)

    @overriding
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Refuses a damaged checkpoint. After an exception, which no callback sees, it leaves a plain model."""
        if resume_from_checkpoint is True and self._uses_any_flag():
            resume_from_checkpoint = saving.last_checkpoint(self.args) or True
        if isinstance(resume_from_checkpoint, str | Path) and self._uses_plugins():
            intact.check_checkpoint(Path(resume_from_checkpoint))
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, AutoDPCallback):
                callback.check_models(self.model)
        reading = piecewise.reading_best_model(self) if self._uses_plugins() else nullcontext()
        try:
            with versions.naming_versions(), reading:
                return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]
        except BaseException as error:
            run = self.optimizer and run_of(self.optimizer)
            better = (run and whole.explain(error)) or lack_of_room.explain(error, self, run or None)
            if run and not run.parallel:  # that would wait for ranks which may be gone
                run.finish()
            if self._uses_any_flag() and not (run and run.parallel):
                _forget_partial_gradients(self.model)
            if better:
                raise better from error
            raise
        finally:
            preemption.end(self.state)

    @overriding
    def _wrap_model(self, model: Layer, training: bool = True, **kwargs: Any) -> Layer:
        """A model from `on_host()` moves to the device, unless its parameters are to be offloaded."""
        with wrapping(self) if training else nullcontext():
            return super()._wrap_model(model, training=training, **kwargs)  # type: ignore[misc]

    @overriding
    def _load_flex_checkpoint(self, checkpoint: str) -> None:
        """paddleformers' default way to resume. The stock method puts all weights and state on the device, twice."""
        load = super()._load_flex_checkpoint  # type: ignore[misc]
        if not self._uses_plugins():
            return load(checkpoint)
        if callers.is_stock_method(load) and flex_checkpoints.resume(self, Path(checkpoint)):
            self._has_checked_weights = True
            return
        fleet.start_on_one_rank()
        with piecewise.reading(self):
            load(checkpoint)

    @overriding
    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Refuses the weights of another model."""
        if not self._uses_plugins():
            return super()._load_from_checkpoint(*args, **kwargs)  # type: ignore[misc]
        with piecewise.reading(self), resuming.checking_weights(self):
            super()._load_from_checkpoint(*args, **kwargs)  # type: ignore[misc]

    @overriding
    def save_model(self, *args: Any, **kwargs: Any) -> None:
        saving.leave_files_in_the_way(self, *args, **kwargs)
        with piecewise.writing(self) if self._uses_plugins() else nullcontext():
            super().save_model(*args, **kwargs)  # type: ignore[misc]


def _forget_partial_gradients(model: Layer) -> None:
    """The stock trainer begins without clearing them, so its first step would add those of the interrupted one."""
    for param in model.parameters():
        grads.clear(param, set_to_zero=True)
