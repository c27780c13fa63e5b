"""The trainers' objects, for annotations. PaddleNLP and paddleformers each have their own classes of them."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from paddlenlp import trainer

AnyTrainer: TypeAlias = "trainer.Trainer"
Arguments: TypeAlias = "trainer.TrainingArguments"
Control: TypeAlias = "trainer.TrainerControl"
State: TypeAlias = "trainer.TrainerState"
