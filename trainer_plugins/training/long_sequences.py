"""Puts the converters for long sequences on a trainer's models, while it trains or evaluates."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat.trainers import losses, trainers
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.converters import token_wise
from trainer_plugins.converters.lazy_logits import made_real
from trainer_plugins.converters.sizes import Sizes
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.memory import room
from trainer_plugins.planning import pieces
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB
from trainer_plugins.training import predictions
from trainer_plugins.training.lazy_heads import LazyHeads
from trainer_plugins.training.run import run_of

_SERVED, _ASKERS = "_trainer_plugins_long", "_trainer_plugins_long_askers"


def serve(trainer: AnyTrainer, patches: Patches) -> None:
    """Until `patches` are undone. A second call for one trainer does nothing."""
    if _SERVED not in vars(trainer):
        own = Patches()  # `patches` may have wrapped the same methods
        patches.also(own.undo)
        own.set(trainer, _SERVED, LongSequences(trainer, own))


def sizes_of(trainer: AnyTrainer) -> Sizes | None:
    served = vars(trainer).get(_SERVED)
    return served and served.sizes


def serve_evaluations(trainer: AnyTrainer, callback: object) -> None:
    """From now on, for as long as the trainer has the callback. No event tells of an evaluation's beginning."""
    if _ASKERS not in vars(trainer):
        vars(trainer)[_ASKERS] = set()
        Patches().wrap(trainer, "evaluation_loop", partial(_evaluation_loop, trainer))
    vars(trainer)[_ASKERS].add(id(callback))


def _evaluation_loop(trainer: AnyTrainer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    patches = Patches()
    with patches:
        if vars(trainer)[_ASKERS].intersection(map(id, trainer.callback_handler.callbacks)):
            serve(trainer, patches)
            predictions.join_on_the_host(patches)
        return original(*args, **kwargs)


class LongSequences:
    def __init__(self, trainer: AnyTrainer, patches: Patches) -> None:
        bucket_mb = getattr(trainer.args, "optimizer_bucket_mb", DEFAULT_BUCKET_MB)
        self._trainer, self._moment = trainer, (-1, False)
        self.sizes = Sizes(room=room.for_passes(None), bucket_bytes=int(bucket_mb * 2**20))
        models = [trainer.model, *trainers.other_models(trainer)]
        for model in models:
            token_wise.cut_when_long(model, self.sizes, patches)
        self._heads = LazyHeads(trainer, models, self.sizes, patches)
        patches.wrap(trainer, "compute_loss", self._compute_loss)
        patches.wrap(trainer, "prediction_step", self._prediction_step)

    def _compute_loss(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._heads.is_deferring():  # `prediction_step` has decided, and takes care of what comes back
            return original(*args, **kwargs)
        self._follow_the_step(is_evaluating=False)
        model, inputs, returns_outputs = _arguments(args, kwargs, "return_outputs")
        call = partial(original, *args, **kwargs)
        return made_real(self._heads.for_loss(call, model, inputs, returns_outputs), lambda lazy: lazy.whole)

    def _prediction_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._follow_the_step(is_evaluating=True)
        model, inputs, is_loss_only = _arguments(args, kwargs, "prediction_loss_only")
        call = partial(original, *args, **kwargs)
        if losses.generates(self._trainer) and not is_loss_only:
            return call()
        found = self._heads.for_prediction(call, model, inputs)
        return predictions.made_real(found, self._trainer, sys._getframe())

    def _follow_the_step(self, *, is_evaluating: bool) -> None:
        if self._moment != (moment := (self._trainer.state.global_step, is_evaluating)):
            self._moment, run = moment, self._trainer.optimizer and run_of(self._trainer.optimizer)
            self.sizes.is_measured = bool(run and run.is_being_measured)
            self.sizes.cuts_all = self.sizes.has_cut
            left = room.for_passes(run.placement.room if run else None)
            self.sizes.room = min(self.sizes.room, pieces.steady(left) if run and run.cache else left)


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any], switch: str) -> tuple[Layer | None, object, bool]:
    """The first three of a stock method: the model, the batch and a switch. A subclass's method may have others."""
    given = dict(zip(("model", "inputs", switch), args, strict=False)) | kwargs
    model = given.get("model")
    is_on = all(given.get(switch) is not off for off in (None, False))
    return model if isinstance(model, Layer) else None, given.get("inputs"), is_on
