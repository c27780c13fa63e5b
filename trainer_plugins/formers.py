"""`Trainer` and `TrainingArguments` on top of paddleformers', whichever other trainer is installed."""

from dataclasses import dataclass, field

from trainer_plugins.compat import fleet, packages

_stock = packages.load("paddleformers")  # first, since the callbacks derive from the imported trainer's class

from trainer_plugins.arguments import Flags, register_callbacks  # noqa: E402
from trainer_plugins.trainer import TrainerMixin  # noqa: E402

register_callbacks(_stock)


@dataclass
class TrainingArguments(Flags, _stock.TrainingArguments):  # type: ignore[name-defined]
    """paddleformers' arguments with the flags of this package, which also take effect in the stock `Trainer`."""

    sharding: str = field(  # type: ignore[assignment]
        default=None,
        metadata={"help": "As in paddleformers: stage1, stage2 or stage3. The default is stage1 without --auto_dp."},
    )

    def __post_init__(self) -> None:
        if self.sharding is None:
            self.sharding = "" if self.auto_dp else _stock.TrainingArguments.sharding
        super().__post_init__()


class Trainer(TrainerMixin, _stock.Trainer):  # type: ignore[name-defined]
    """paddleformers' trainer with `TrainerMixin`."""

    def _load_flex_checkpoint(self, checkpoint: str) -> None:
        if self._uses_plugins():
            fleet.start_on_one_rank()
        super()._load_flex_checkpoint(checkpoint)
