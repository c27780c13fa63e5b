"""What the callbacks share: the moments at which the trainer's loop reaches the step."""

from typing import Any

import paddle

from trainer_plugins.compat.trainers import TrainerCallback
from trainer_plugins.step.attachment import attachment_of, configure
from trainer_plugins.step.options import DEFAULT_BUCKET_MB


class StepCallback(TrainerCallback):
    """Every event may arrive through several callbacks, so each does its work once and then finds it done."""

    def _options(self, args: Any) -> dict[str, Any]:
        """The fields of `Options` that this callback sets."""
        raise NotImplementedError

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if optimizer is None:
            raise ValueError(f"{type(self).__name__} got no optimizer. Add it to a Trainer, or pass optimizer=.")
        if paddle.distributed.get_world_size() > 1:
            raise ValueError(f"{type(self).__name__} does not handle several ranks. Train on one, or remove it.")
        bucket_mb = getattr(args, "optimizer_bucket_mb", DEFAULT_BUCKET_MB)
        configure(optimizer, default_bucket_mb=bucket_mb, **self._options(args))

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        # By now every callback has set its options, and no backward pass has run.
        if attachment := attachment_of(optimizer):
            attachment.prepare()

    def on_optimizer_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if attachment := attachment_of(optimizer):
            attachment.prepare()
            if kwargs.get("scaler") is not None:
                attachment.use_scaler(kwargs["scaler"])

    def on_train_end(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if attachment := attachment_of(optimizer):
            attachment.finish()
