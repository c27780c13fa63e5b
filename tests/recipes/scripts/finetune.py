"""SFT and LoRA, written as PaddleNLP's own recipes are. It knows nothing of trainer_plugins."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import PdArgumentParser, get_last_checkpoint, set_seed
from paddlenlp.transformers import AutoModelForCausalLM
from paddlenlp.trl import SFTConfig, SFTTrainer


@dataclass
class FinetuneArguments(SFTConfig):
    weight_decay: float = field(default=0.1)


@dataclass
class ModelArguments:
    model_name_or_path: str = field(default=None)
    lora: bool = field(default=False)
    eval_with_do_generation: bool = field(default=False)


def collate(rows):
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def main():
    parser = PdArgumentParser((ModelArguments, FinetuneArguments))
    if len(sys.argv) == 2 and sys.argv[1].endswith(".json"):
        model_args, training_args = parser.parse_json_file(sys.argv[1])
    else:
        model_args, training_args = parser.parse_args_into_dataclasses()
    generates = model_args.eval_with_do_generation
    paddle.set_device(training_args.device)
    set_seed(training_args.seed)
    model = AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path, dtype="float32")
    if model_args.lora:
        model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=2, dtype="float32"))
        model.mark_only_lora_as_trainable()
    rows = [{"input_ids": row[:-1], "labels": row[1:]} for row in np.random.default_rng(0).integers(1, 64, (16, 9))]
    if generates:
        rows = [row | {"attention_mask": np.ones(8, "int64"), "position_ids": np.arange(8)} for row in rows]
    special = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}

    def keep_generated(prediction):
        np.save(Path(training_args.output_dir, f"generated-{trainer.state.global_step}.npy"), prediction.predictions)
        return {}

    trainer = SFTTrainer(
        model=model,
        args=training_args,
        tokenizer=SimpleNamespace(save_pretrained=lambda folder: None, **special),
        data_collator=collate,
        train_dataset=paddle.io.Subset(rows, range(12)),
        eval_dataset=paddle.io.Subset(rows, range(12, 16)),
        do_generation=generates,
        gen_args=SimpleNamespace(top_k=1, top_p=1.0),
        data_args=SimpleNamespace(max_length=12),
        compute_metrics=keep_generated if generates else None,
    )
    output = training_args.output_dir
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output) if Path(output).is_dir() else None)
    trainer.save_model()
    trainer.save_metrics("eval", trainer.evaluate())


if __name__ == "__main__":
    main()
