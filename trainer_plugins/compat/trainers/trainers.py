"""The trainer's classes, and the little of it that is private."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import callers
from trainer_plugins.compat.paddle.callers import Caller
from trainer_plugins.compat.trainers import packages
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer, State
from trainer_plugins.foundation.patches import Patches

Trainer: Any = packages.in_use()[0].Trainer


class TrainerCallback(*(package.TrainerCallback for package in packages.in_use())):  # type: ignore[misc]
    """A callback for either trainer."""

    def on_save_hf(self, *args: Any, **kwargs: Any) -> None:
        """The one event that only paddleformers has."""


def stock_class(trainer: AnyTrainer) -> type:
    kinds = [packages.load(name).Trainer for name in packages.imported()]
    return next(kind for kind in kinds if isinstance(trainer, kind))


def calling(state: State) -> Caller | None:
    """The trainer that is calling a callback with `state`, or None if other code is."""
    kinds = tuple(packages.load(name).Trainer for name in packages.imported())
    return callers.find(lambda owner: isinstance(owner, kinds) and vars(owner).get("state") is state)


def prints_logs(callback: object) -> bool:
    """Whether it is one of the two callbacks through which a stock trainer writes its log to the console."""
    kind = type(callback)
    return kind.__name__ in names.CONSOLE_CALLBACKS and kind.__module__.startswith("paddle")


def other_models(trainer: AnyTrainer) -> list[Layer]:
    """The frozen reference of a preference trainer, such as DPO's."""
    found = getattr(trainer, "ref_model", None)
    return [found] if isinstance(found, Layer) and found is not trainer.model else []


def saved_parameters(model: Layer) -> dict[str, Any]:
    """By their keys in a unified checkpoint. A model with adapters or a prefix saves only those."""
    if hasattr(model, "prefix_config"):
        return model.prefix_encoder.state_dict()
    return getattr(model, "get_trainable_state_dict", model.state_dict)()


def before_loading_weights(trainer: AnyTrainer, action: Callable[[], None], patches: Patches) -> None:
    """Calls `action` before any of the ways in which `load_best_model_at_end` loads a model."""

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if callers.in_training_loop(callers.outside(sys._getframe())):
            action()
        return original(*args, **kwargs)

    for name in ("_set_state_dict_in_model", "_load_best_model_from_peft_checkpoint"):
        patches.wrap(trainer, name, load)
    if handler := getattr(trainer, "unified_checkpoint_handler", None):
        patches.wrap(handler, "load_unified_checkpoint", load)


def around_wrapping(trainer: AnyTrainer, context: Callable[[], AbstractContextManager[None]]) -> None:
    """From now on the trainer wraps its model for training inside `context()`."""

    def wrap(original: Callable[..., Layer], model: Layer, training: bool = True, **kwargs: Any) -> Layer:
        with context() if training else nullcontext():
            return original(model, training=training, **kwargs)

    if "_wrap_model" not in vars(trainer):
        Patches().wrap(trainer, "_wrap_model", wrap)
