"""Fine-tune a causal model, in full or with LoRA, on your file or on Python's documentation.

    python examples/finetune_causal_lm.py --offload_optimizer
    python examples/finetune_causal_lm.py --offload_optimizer --bf16 --fp16_opt_level O2 --max_steps 200
    python examples/finetune_causal_lm.py --flatten_param_grads --lora --learning_rate 1e-3 \\
        --train_file examples/samples/instructions.jsonl --num_train_epochs 3
    python examples/finetune_causal_lm.py --lora --learning_rate 1e-3 --offload_frozen_bits 4 --offload_dir scratch

Every trainer flag works, and overrides the defaults below. `--help` lists them.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

from paddlenlp.transformers import AutoModelForCausalLM
from toolkit import models, python_docs, runs
from toolkit.files import DataError, FileArguments
from toolkit.sequences import Encoder, Example, pad
from toolkit.splits import hold_out
from toolkit.tasks import Conversation, read_causal

from trainer_plugins import Trainer

DEFAULT_FLAGS = [
    "--output_dir=output/finetune_causal_lm",
    "--max_steps=24",
    "--per_device_train_batch_size=1",
    "--per_device_eval_batch_size=1",
    "--learning_rate=5e-5",
    "--logging_steps=8",
]


@dataclass
class ModelArguments(models.CausalArguments):
    flash_attention: bool = field(default=False, metadata={"help": "Keep no attention scores. The CPU cannot do that."})


@dataclass
class DataArguments(FileArguments):
    python_docs: str = field(
        default="reference",
        metadata={"help": "Without a file: plain text, or questions and answers.", "choices": ["reference", "answers"]},
    )
    sequence_length: int = field(default=128, metadata={"help": "The most tokens in a sequence."})
    held_out_sequences: int = field(default=8, metadata={"help": "Sequences for the held-out loss; 0 skips it."})


def read(data: DataArguments) -> list[str] | list[Conversation]:
    if data.train_file is not None:
        return read_causal(data)
    return [python_docs.reference_text()] if data.python_docs == "reference" else python_docs.docstring_answers()


def encode(
    items: list[str] | list[Conversation], folder: Path, data: DataArguments
) -> tuple[list[Example], list[Example]]:
    """Return training and held-out sequences. The turns of a conversation stay on one side."""
    encoder = Encoder(folder, data.sequence_length)
    if isinstance(items[0], str):
        return hold_out(encoder.documents(items), data.held_out_sequences)
    groups = [encoder.answers(conversation) for conversation in items]
    if not any(groups):
        raise DataError(f"Every prompt is longer than --sequence_length {data.sequence_length}. Raise it.")
    answers = sum(message["role"] == "assistant" for conversation in items for message in conversation[1:])
    full = sum(len(example["labels"]) == data.sequence_length for group in groups for example in group)
    print(
        f"Of {answers} answers, {full} are cut at --sequence_length {data.sequence_length}, "
        f"and {answers - sum(map(len, groups))} are left out because the prompt fills it."
    )
    train_groups, held_out_groups = hold_out([group for group in groups if group], data.held_out_sequences)
    return [row for group in train_groups for row in group], [row for group in held_out_groups for row in group]


def main() -> None:
    options, data, args = runs.start(DEFAULT_FLAGS, ModelArguments, DataArguments)
    models.check_checkpoint(args, lora=options.lora)
    items = read(data)
    folder = models.find(options.model_name_or_path)
    train_set, held_out_set = encode(items, folder, data)
    if options.flash_attention:
        # Or PaddleNLP builds a mask for each pair of tokens even so. Rows that are padded on the right need none.
        os.environ["USE_CASUAL_MASK"] = "True"
    # PaddleNLP reports a tied `lm_head.weight` as newly initialized. It is the embedding, which does load.
    model = models.load(AutoModelForCausalLM, folder, args, use_flash_attention=options.flash_attention)
    if options.lora:
        model = models.with_lora(model, options.lora_rank)

    trainer = Trainer(model=model, args=args, data_collator=pad, train_dataset=train_set, eval_dataset=held_out_set)
    report = runs.train(trainer, "loss")

    if trainer.is_world_process_zero():
        report += f"\nSequences:     {len(train_set)} for training, {len(held_out_set)} held out"
        report += f"\nPeak memory:   {runs.peak_memory(args.device)}"
        print(report + models.save_causal(model, folder, args))


if __name__ == "__main__":
    runs.run(main)
