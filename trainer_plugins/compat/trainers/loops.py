"""The stock trainer's loop over micro-batches, as seen from inside `training_step`."""

from types import FrameType
from typing import NamedTuple

import paddle

from trainer_plugins.compat.paddle import callers
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers import packages
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer

_VARIABLES = ("step_control", "step", "steps_in_epoch", "tr_loss")
_BETWEEN_MICRO_BATCHES = ("on_substep_end", "on_load_data_end")
# What the loop and DPO count as micro-batches go by. No pass reads them, unless `why_in_order` says so.
TALLIES = frozenset(("trained_tokens", "trained_effective_tokens", "train_step_count"))


class Turn(NamedTuple):
    """Where the loop stands at one call of `training_step`."""

    frame: FrameType
    is_first: bool  # of its step
    is_last: bool  # before the step, or the end of the epoch if the loop knows of it

    def add_to_logged_loss(self, loss: Tensor | float) -> None:
        """As the loop adds what `training_step` returns."""
        total = self.frame.f_locals["tr_loss"]
        with paddle.no_grad():
            paddle.assign((total + loss).astype(total.dtype).reshape(total.shape), total)


def turn_of(frame: FrameType, micro_batches: int) -> Turn | None:
    """None unless `frame` is the stock loop."""
    if not callers.in_training_loop(frame) or not (variables := frame.f_locals).keys() >= set(_VARIABLES):
        return None
    done, in_epoch, epoch_length, _ = map(variables.get, _VARIABLES)
    assert done is not None and in_epoch is not None
    return Turn(frame, done % micro_batches == 0, (done + 1) % micro_batches == 0 or in_epoch + 1 == epoch_length)


def why_in_order(trainer: AnyTrainer) -> str | None:
    """What, of the trainer's set-up, acts between one micro-batch and the next."""
    handler = trainer.callback_handler
    if not callers.is_framework(type(handler).__module__) or vars(handler).keys() & {
        *_BETWEEN_MICRO_BATCHES,
        "call_event",
    }:
        return "the trainer's callback_handler is not the stock one"
    idle = {
        getattr(package.TrainerCallback, event) for package in packages.in_use() for event in _BETWEEN_MICRO_BATCHES
    }
    for callback in handler.callbacks:
        for event in _BETWEEN_MICRO_BATCHES:
            method = getattr(getattr(callback, event), "__func__", None)
            if method not in idle and not getattr(method, "__module__", "").startswith("trainer_plugins."):
                return f"{type(callback).__name__}.{event} runs between micro-batches"
    if getattr(getattr(trainer, "dpo_config", None), "ref_model_update_steps", 0) > 0:
        return "ref_model_update_steps changes the reference model between micro-batches"
    return None
