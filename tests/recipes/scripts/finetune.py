"""SFT and LoRA, written as PaddleNLP's own recipes are. It knows nothing of trainer_plugins."""

import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import PdArgumentParser, set_seed
from paddlenlp.transformers import AutoModelForCausalLM
from paddlenlp.trl import SFTConfig, SFTTrainer


@dataclass
class FinetuneArguments(SFTConfig):
    weight_decay: float = field(default=0.1)


@dataclass
class ModelArguments:
    model_name_or_path: str = field(default=None)
    lora: bool = field(default=False)


def collate(rows):
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def main():
    parser = PdArgumentParser((ModelArguments, FinetuneArguments))
    if len(sys.argv) == 2 and sys.argv[1].endswith(".json"):
        model_args, training_args = parser.parse_json_file(sys.argv[1])
    else:
        model_args, training_args = parser.parse_args_into_dataclasses()
    paddle.set_device(training_args.device)
    set_seed(training_args.seed)
    model = AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path, dtype="float32")
    if model_args.lora:
        model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=2, dtype="float32"))
        model.mark_only_lora_as_trainable()
    rows = [{"input_ids": row[:-1], "labels": row[1:]} for row in np.random.default_rng(0).integers(1, 64, (16, 9))]
    trainer = SFTTrainer(
        model=model,
        args=training_args,
        tokenizer=SimpleNamespace(save_pretrained=lambda folder: None),
        data_collator=collate,
        train_dataset=paddle.io.Subset(rows, range(12)),
        eval_dataset=paddle.io.Subset(rows, range(12, 16)),
    )
    trainer.train()
    trainer.save_model()
    trainer.save_metrics("eval", trainer.evaluate())


if __name__ == "__main__":
    main()
