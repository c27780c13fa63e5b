"""Teach a causal model to prefer some answers to others with DPO, in full or with LoRA, on one card or several.

    python examples/align_with_dpo.py --offload_auto
    python examples/align_with_dpo.py --lora --learning_rate 1e-4 --train_file my.jsonl --num_train_epochs 3

Every trainer flag works, and overrides the defaults below. `--help` lists them.
"""

from dataclasses import dataclass, field
from pathlib import Path

from paddlenlp.transformers import AutoModelForCausalLM
from paddlenlp.trl import DPOTrainer
from toolkit import models, runs
from toolkit.files import DataError, FileArguments
from toolkit.pairs import Pair, join
from toolkit.sequences import Encoder
from toolkit.splits import hold_out
from toolkit.tasks import Preference, read_preferences

from trainer_plugins import TrainerMixin

SAMPLE = Path(__file__).parent / "samples" / "preferences.jsonl"
DEFAULT_FLAGS = [
    "--output_dir=output/align_with_dpo",
    "--max_steps=12",
    "--per_device_train_batch_size=1",
    "--per_device_eval_batch_size=1",
    "--learning_rate=5e-6",
    "--logging_steps=4",
    "--auto_dp",  # with none of our flags, DPOTrainer fails on one card, where this one changes nothing else
]


@dataclass
class DPOConfig(models.CausalArguments):
    beta: float = field(default=0.1, metadata={"help": "The higher, the closer the model stays to its reference."})

    # The rest of what DPOTrainer reads.
    loss_type, reference_free, ref_model_update_steps = "sigmoid", False, -1
    label_smoothing, pref_loss_ratio, sft_loss_ratio = 0.0, 1.0, 0.0


@dataclass
class DataArguments(FileArguments):
    train_file: str = field(default=str(SAMPLE), metadata={"help": "A file of prompts, each with two answers."})
    sequence_length: int = field(default=128, metadata={"help": "The most tokens in a prompt and one answer."})
    held_out_prompts: int = field(default=8, metadata={"help": "Prompts for the held-out loss; 0 skips it."})


class Trainer(TrainerMixin, DPOTrainer):
    pass


def encode(items: list[Preference], folder: Path, data: DataArguments) -> tuple[list[Pair], list[Pair]]:
    """Return training and held-out pairs. Those of one prompt stay on one side."""
    encoder = Encoder(folder, data.sequence_length)
    by_prompt: dict[str, list[Pair]] = {}
    for item in items:
        chosen, rejected = (
            encoder.answers([*item.prompt, {"role": "assistant", "content": answer}])
            for answer in (item.chosen, item.rejected)
        )
        if chosen != rejected:
            by_prompt.setdefault(repr(item.prompt), []).append((chosen[0], rejected[0]))
    pairs = [pair for group in by_prompt.values() for pair in group]
    if not pairs:
        raise DataError(f"No two answers differ within --sequence_length {data.sequence_length}. Raise it.")
    cut = sum(any(len(one["labels"]) == data.sequence_length for one in pair) for pair in pairs)
    print(
        f"Of {len(items)} pairs, {cut} are cut at --sequence_length {data.sequence_length}, "
        f"and {len(items) - len(pairs)} are left out because their answers do not differ within it."
    )
    training, held_out = hold_out(list(by_prompt.values()), data.held_out_prompts)
    return [pair for group in training for pair in group], [pair for group in held_out for pair in group]


def main() -> None:
    config, data, args = runs.start(DEFAULT_FLAGS, DPOConfig, DataArguments)
    models.check_checkpoint(args, lora=config.lora)
    items = read_preferences(data)
    folder = models.find(config.model_name_or_path)
    train_set, held_out_set = encode(items, folder, data)
    model = models.load(AutoModelForCausalLM, folder, args)
    # With adapters, the reference is the same model with them switched off.
    reference = None if config.lora else models.load(AutoModelForCausalLM, folder, args)
    if config.lora:
        model = models.with_lora(model, config.lora_rank)

    trainer = Trainer(
        model=model,
        ref_model=reference,
        dpo_config=config,
        args=args,
        data_collator=join,
        train_dataset=train_set,
        eval_dataset=held_out_set,
    )
    report = runs.train(trainer, *(["loss", "rewards/margins"] if args.should_save else []))

    if trainer.is_world_process_zero():
        report += f"\nPairs:         {len(train_set)} for training, {len(held_out_set)} held out"
        report += f"\nPeak memory:   {runs.peak_memory(args.device)}"
        print(report + models.save_causal(model, folder, args))


if __name__ == "__main__":
    runs.run(main)
