"""The few methods of the trainer that a callback cannot reach."""

from typing import Any

import paddle

from trainer_plugins.callbacks.base import StepCallback
from trainer_plugins.compat import devices, trainers


class TrainerMixin:
    """Put it before a trainer class: `class MyTrainer(TrainerMixin, SFTTrainer)`. With no flag it changes nothing."""

    args: Any
    callback_handler: Any
    model: Any

    def _uses_plugins(self) -> bool:
        return any(isinstance(callback, StepCallback) for callback in self.callback_handler.callbacks)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Resumes straight into host memory. The stock method puts the whole state on the device first."""
        load = super()._load_optimizer_and_scheduler  # type: ignore[misc]
        if checkpoint is None or not self._uses_plugins() or paddle.distributed.get_world_size() > 1:
            return load(checkpoint)
        with devices.using("cpu"):
            load(checkpoint)
        trainers.move_scaler_to_device(self)

    def _set_state_dict_in_model(self, state_dict: dict[str, Any]) -> None:
        """Refuses the weights of another model, of which the stock method would load whatever fits."""
        if self._uses_plugins():
            for name, param in self.model.state_dict().items():
                saved = state_dict.get(name)
                if (saved is None and not param.stop_gradient) or (
                    saved is not None and list(saved.shape) != list(param.shape)
                ):
                    found = "is missing" if saved is None else f"has shape {list(saved.shape)}, not {list(param.shape)}"
                    raise ValueError(
                        f"The checkpoint belongs to another model: {name} {found}. Resume from one of this model."
                    )
        super()._set_state_dict_in_model(state_dict)  # type: ignore[misc]


class Trainer(TrainerMixin, trainers.Trainer):
    """The stock trainer with `TrainerMixin`."""
