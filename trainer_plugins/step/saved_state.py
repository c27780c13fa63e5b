"""Whether loaded optimizer state belongs to this model and optimizer."""

from collections.abc import Mapping, Sequence

import numpy as np

from trainer_plugins.compat.paddle import slots
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.planning.specs import MASTER
from trainer_plugins.step.blueprint import Blueprint

_OTHER_MODEL = (
    "The checkpoint's optimizer state belongs to another model or optimizer: {}. Resume from a checkpoint of this "
    "model, or pass --ignore_load_lr_and_optim to start with new state."
)


def check(blueprint: Blueprint, saved: Mapping[str, Tensor | np.ndarray], *, resuming: bool) -> None:
    """`saved` holds tensors by `Slot.key`."""
    for key, value in saved.items():
        slot = blueprint.slots.get(key)
        if slot is None and not slots.is_extra(key):
            raise ValueError(_OTHER_MODEL.format(f"nothing here has the state {key}"))
        if slot is not None and tuple(value.shape) != slot.shape:
            raise ValueError(_OTHER_MODEL.format(f"{key} has shape {list(value.shape)}, not {list(slot.shape)}"))
    if resuming and blueprint.keys and saved.keys() & blueprint.slots.keys() and not saved.keys() & blueprint.keys:
        raise ValueError(_OTHER_MODEL.format("all of its state is for parameters that are frozen here"))
    for member in blueprint.members:
        keys = [slot.key for slot in member.slots if slot.name != MASTER]
        missing = [key for key in keys if key not in saved]
        if 0 < len(missing) < len(keys):
            raise ValueError(_OTHER_MODEL.format(f"it lacks {missing[0]}"))


def check_no_gap(params: Sequence[Tensor], loaded: list[Tensor], new: list[Tensor]) -> None:
    """The state alone cannot tell a smaller model's checkpoint from one with unused parameters.

    So this refuses what the stock optimizer refuses: in the first step, a parameter without state before one with it.
    """
    order = {id(param): index for index, param in enumerate(params)}
    last = max((order[id(param)] for param in loaded), default=-1)
    if early := [param for param in new if order[id(param)] < last]:
        raise ValueError(_OTHER_MODEL.format(f"it has no state for {early[0].name}"))
