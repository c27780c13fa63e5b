"""Train DistilBERT to classify the texts of your file, or paragraphs of Python's documentation by their topic.

    python examples/classify_text.py --offload_optimizer
    python examples/classify_text.py --offload_optimizer --train_file examples/samples/tickets.csv --num_train_epochs 5

Every trainer flag works, and overrides the defaults below. `--help` lists them.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddlenlp.trainer import EvalPrediction
from paddlenlp.transformers import AutoModelForSequenceClassification
from tokenizers import Tokenizer
from toolkit import models, python_docs, runs
from toolkit.files import FileArguments
from toolkit.splits import hold_out_by_class
from toolkit.tasks import read_labelled

from trainer_plugins import Trainer

DEFAULT_FLAGS = [
    "--output_dir=output/classify_text",
    "--max_steps=60",
    "--per_device_train_batch_size=8",
    "--learning_rate=1e-4",
    "--logging_steps=10",
    "--label_names=labels",  # DistilBERT's `forward` has no such argument, so the trainer cannot tell
]


@dataclass
class Arguments(FileArguments):
    model_name_or_path: str = field(
        default="distilbert/distilbert-base-uncased", metadata={"help": "A name on the Hugging Face Hub, or a folder."}
    )
    sequence_length: int = field(default=64, metadata={"help": "The most tokens of a text that the model reads."})
    held_out_share: float = field(default=0.2, metadata={"help": "The share of each class to measure accuracy on."})


def collate(tokenizer: Tokenizer, classes: dict[str, int], rows: list[tuple[str, str]]) -> dict[str, Any]:
    encodings = tokenizer.encode_batch([text for text, _ in rows])
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], "int64"),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], "int64"),
        "labels": np.array([classes[label] for _, label in rows], "int64"),
    }


def accuracy(output: EvalPrediction) -> dict[str, float]:
    return {"accuracy": float(np.mean(output.predictions.argmax(-1) == output.label_ids))}


def main() -> None:
    options, args = runs.start(DEFAULT_FLAGS, Arguments)
    rows = python_docs.labelled_paragraphs() if options.train_file is None else read_labelled(options)
    train_set, held_out_set = hold_out_by_class(rows, options.held_out_share)
    names = dict(enumerate(sorted({label for _, label in rows})))
    classes = {name: index for index, name in names.items()}

    folder = models.find(options.model_name_or_path)
    model = models.load(AutoModelForSequenceClassification, folder, args, num_labels=len(names))
    model.config.id2label, model.config.label2id = names, classes
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(min(options.sequence_length, model.config.max_position_embeddings))
    tokenizer.enable_padding(pad_id=model.config.pad_token_id)

    trainer = Trainer(
        model=model,
        criterion=paddle.nn.CrossEntropyLoss(),
        args=args,
        data_collator=partial(collate, tokenizer, classes),
        train_dataset=train_set,
        eval_dataset=held_out_set,
        compute_metrics=accuracy,
    )
    report = runs.train(trainer, "loss", "accuracy")

    if trainer.is_world_process_zero():
        commonest = max(Counter(label for _, label in held_out_set).values()) / len(held_out_set)
        report += f"\nAlways guessing the commonest of the {len(names)} classes: {commonest:.3f}"
        report += f"\nTexts:         {len(train_set)} for training, {len(held_out_set)} held out"
        report += f"\nPeak memory:   {runs.peak_memory(args.device)}"
        print(f"{report}\nModel:         {models.save(model, folder, args)}")


if __name__ == "__main__":
    runs.run(main)
