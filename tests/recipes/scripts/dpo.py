"""DPO with a reference model or with LoRA, written as PaddleNLP's own recipe is. It knows nothing of trainer_plugins.

It resumes from the last checkpoint in its output folder. Each evaluation also writes some generated tokens there.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import PdArgumentParser, TrainerCallback, TrainingArguments, get_last_checkpoint, set_seed
from paddlenlp.transformers import AutoConfig, AutoModelForCausalLM
from paddlenlp.trl import DPOTrainer


@dataclass
class DPOArguments(TrainingArguments):
    model_name_or_path: str = None


@dataclass
class DPOConfig:
    beta: float = 0.1
    label_smoothing: float = 0.0
    loss_type: str = "sigmoid"
    pref_loss_ratio: float = 1.0
    sft_loss_ratio: float = 0.0
    ref_model_update_steps: int = -1
    reference_free: bool = False
    lora: bool = False


def collate(rows):
    """A row is a prompt of 4 tokens, a chosen answer of 4 and a rejected one of 4."""
    ids, position = np.stack(rows), np.arange(12)
    return {
        "input_ids": ids,
        "position_ids": np.tile(position, (len(ids), 1)),
        "chosen_labels": np.roll(ids, -1, 1) * ((position >= 4) & (position < 8)),
        "rejected_labels": np.roll(ids, -1, 1) * (position >= 8),
        "response_indexs": np.array([[row, 4, 8, 12] for row in range(len(ids))]),
    }


class Sampling(TrainerCallback):
    def on_evaluate(self, args, state, control, model, **kwargs):
        prompts = paddle.to_tensor(np.stack(rows[-2:])[:, :4])
        options = {"attention_mask": paddle.ones_like(prompts), "use_cache": True, "max_new_tokens": 4}
        tokens, _ = model.generate(input_ids=prompts, decode_strategy="greedy_search", **options)
        np.save(Path(args.output_dir, f"generated-{state.global_step}.npy"), tokens.numpy())


args, dpo_config = PdArgumentParser((DPOArguments, DPOConfig)).parse_json_file_and_cmd_lines()
paddle.set_device(args.device)
set_seed(args.seed)
last_checkpoint = get_last_checkpoint(args.output_dir) if Path(args.output_dir).is_dir() else None
model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype="float32")
if dpo_config.lora:
    model, ref_model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=2, dtype="float32")), None
    model.mark_only_lora_as_trainable()
else:
    ref_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model_name_or_path), dtype="float32")
    ref_model.set_state_dict(model.state_dict())
rows = list(np.random.default_rng(0).integers(1, 64, (66, 12)))
trainer = DPOTrainer(
    model=model,
    ref_model=ref_model,
    dpo_config=dpo_config,
    args=args,
    data_collator=collate,
    train_dataset=paddle.io.Subset(rows, range(64)),
    eval_dataset=paddle.io.Subset(rows, range(64, 66)),
    callbacks=[Sampling()],
)
trainer.train(resume_from_checkpoint=last_checkpoint)
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
