"""`Trainer` and `TrainingArguments` on top of PaddleNLP's, whichever other trainer is installed."""

from dataclasses import dataclass

from trainer_plugins.compat.trainers import packages

_stock = packages.load("paddlenlp")  # first, since the callbacks derive from the imported trainer's class

from trainer_plugins.arguments import ArgumentsMixin  # noqa: E402
from trainer_plugins.trainer import TrainerMixin  # noqa: E402


@dataclass
class TrainingArguments(ArgumentsMixin, _stock.TrainingArguments):  # type: ignore[name-defined]
    """PaddleNLP's arguments with the flags of this package, which also take effect in the stock `Trainer`."""


class Trainer(TrainerMixin, _stock.Trainer):  # type: ignore[name-defined]
    """PaddleNLP's trainer with `TrainerMixin`."""
