"""Lets the trainers of DPO and KTO run where fleet has no part: on one card, and under plain data parallelism."""

from collections.abc import Callable
from functools import partial

from paddle.nn import Layer

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import collectives
from trainer_plugins.compat.trainers import fleet
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.parallel import agreement
from trainer_plugins.streaming import placing

# Note [Reference models]
# These trainers have one method that casts a model to half precision and hands it to fleet. Their constructor calls it
# on the reference model, just after `on_init_end`, and each `evaluate` calls it on the trained model unless that is in
# a wrapper already. Fleet's wrapper fails on one card and where fleet was never started, and it wants the whole model
# on the device. All that it does for a model with no gradients is to give every rank the first rank's weights.

_SERVED = "_trainer_plugins_preferences"


def serve(trainer: AnyTrainer) -> None:
    """For the rest of the trainer's life. Other kinds of trainer, and a second call, are left alone."""
    if hasattr(trainer, names.REFERENCE_WRAPPER) and _SERVED not in vars(trainer):
        vars(trainer)[_SERVED] = True
        Patches().wrap(trainer, names.REFERENCE_WRAPPER, partial(_wrap, trainer))
        fleet.start_on_several_ranks()  # KTO's loss asks it for the ranks


def _wrap(trainer: AnyTrainer, original: Callable[[Layer], Layer], model: Layer) -> Layer:
    if fleet.runs_the_models(trainer):
        if model is not None:
            placing.to_device(model)
        return original(model)
    if model is trainer.model or model is trainer.model_wrapped:
        return model  # it has been cast, except for the layers that the trainer keeps in fp32
    with fleet.without_wrapping():
        reference = original(model)
    if collectives.world_size() > 1:
        agreement.check_same_model(collectives.world(), reference)
        agreement.take_first_weights(collectives.world(), "dp", reference)
    return reference
