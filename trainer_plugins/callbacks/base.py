"""What the callbacks share: the moments at which the trainer's loop reaches the step."""

from typing import Any

from trainer_plugins.callbacks.saving import Saver
from trainer_plugins.compat import fleet, trainers, versions
from trainer_plugins.compat.trainers import TrainerCallback
from trainer_plugins.step.attachment import attachment_of, configure, undoing_on_error
from trainer_plugins.step.options import DEFAULT_BUCKET_MB


class StepCallback(TrainerCallback):
    """Every event may arrive through several callbacks, so each does its work once and then finds it done."""

    def _options(self, args: Any) -> dict[str, Any]:
        """The fields of `Options` that this callback sets."""
        raise NotImplementedError

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if optimizer is None:
            raise ValueError(f"{type(self).__name__} got no optimizer. Add it to a Trainer, or pass optimizer=.")
        with undoing_on_error(optimizer), versions.naming_versions():
            self._start(args, state, optimizer, kwargs.get("model"))
            if (attachment := attachment_of(optimizer)) and (trainer := trainers.calling(state)):
                Saver(trainer, attachment)

    def _start(self, args: Any, state: Any, optimizer: Any, model: Any) -> None:
        for mode in fleet.modes(args, optimizer):
            if mode not in fleet.VERIFIED:
                raise ValueError(
                    f"{type(self).__name__} does not work with {mode}. It works with plain data parallelism, "
                    f"{', '.join(fleet.VERIFIED)}, and --auto_dp, whose levels 2 and 3 replace stage2 and stage3."
                )
        attachment = configure(optimizer, **self._common_options(args), **self._options(args))
        if model is not None:
            attachment.use_model(model)
        fleet.let_sync_reach_the_host(optimizer, attachment.until_the_end, attachment.options.bucket_bytes)

    def _common_options(self, args: Any) -> dict[str, Any]:
        return {
            "default_bucket_mb": getattr(args, "optimizer_bucket_mb", DEFAULT_BUCKET_MB),
            "accumulates": getattr(args, "gradient_accumulation_steps", None) != 1,
        }

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        # By now every callback has set its options, and no backward pass has run.
        if attachment := attachment_of(optimizer):
            with undoing_on_error(optimizer), versions.naming_versions():
                attachment.prepare()

    def on_optimizer_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if attachment := attachment_of(optimizer):
            taken = [lane.gradients for lane in attachment.prepare().lanes if lane.gradients.taken]
            if taken and (trainer := trainers.calling(state)) and self._is_first_in(trainer):
                for gradients in taken:  # the trainer has divided only those that it can see
                    gradients.factor /= trainers.late_divisor(trainer)
            if kwargs.get("scaler") is not None:
                attachment.use_scaler(kwargs["scaler"])

    def _is_first_in(self, trainer: Any) -> bool:
        ours = [other for other in trainer.callback_handler.callbacks if isinstance(other, StepCallback)]
        return not ours or self is ours[0]

    def on_train_end(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if attachment := attachment_of(optimizer):
            attachment.finish()
