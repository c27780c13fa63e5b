"""Imports the trainers, PaddleNLP and paddleformers, either of which may be absent or broken by the other."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from trainer_plugins.compat import names, versions

# Without one of these, `TrainerMixin` or a callback would do nothing and not say so.
_REPLACED = ("_load_optimizer_and_scheduler", "_rotate_checkpoints", "_save_checkpoint", "_set_state_dict_in_model")


class Package(NamedTuple):
    Trainer: Any
    TrainerCallback: Any
    TrainingArguments: Any
    integrations: dict[str, Callable[[], Any]]  # a trainer adds those that `args.report_to` names as callbacks


@cache
def load(name: str) -> Package:
    versions.require_trainer(name)
    try:
        module = import_module(f"{name}.trainer.trainer")
    except ImportError as error:
        raise ImportError(
            f"{name} cannot be imported ({versions.describe()}): {error}. paddlenlp and paddleformers need different "
            f"releases of aistudio-sdk, so installing one breaks the other. Install this package with the extra "
            f"[{name}] to repair {name}. paddleformers' classes are in trainer_plugins.formers."
        ) from error
    versions.warn_if_untested(name)
    for method in _REPLACED:
        if not hasattr(module.Trainer, method):
            raise versions.missing(f"{name}'s Trainer has no {method}")
    with versions.naming_versions():
        integrations = import_module(f"{name}.trainer.integrations").INTEGRATION_TO_CALLBACK
        return Package(module.Trainer, module.TrainerCallback, module.TrainingArguments, integrations)


def imported() -> list[str]:
    """The trainers that the program has imported."""
    return [name for name in versions.TRAINERS if name + names.TRAINER_MODULE in sys.modules]


def in_use() -> list[Package]:
    """The trainers that the program has imported, or else the first that it can import."""
    if found := imported():
        return [load(name) for name in found]
    *others, last = versions.require_trainer(*versions.TRAINERS)
    for name in others:
        try:
            return [load(name)]
        except ImportError:
            continue
    return [load(last)]
