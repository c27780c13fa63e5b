"""DPO with a reference model, written as PaddleNLP's own recipe is."""

from dataclasses import dataclass

import numpy as np
import paddle
from paddle.distributed import fleet
from paddlenlp.trainer import PdArgumentParser, TrainingArguments, set_seed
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


args, dpo_config = PdArgumentParser((DPOArguments, DPOConfig)).parse_json_file_and_cmd_lines()
paddle.set_device(args.device)
set_seed(args.seed)
fleet.distributed_model = lambda model: model  # on one rank, that of Paddle 3.3 takes only pipelines
model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype="float32")
ref_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model_name_or_path), dtype="float32")
ref_model.set_state_dict(model.state_dict())
trainer = DPOTrainer(
    model=model,
    ref_model=ref_model,
    dpo_config=dpo_config,
    args=args,
    data_collator=collate,
    train_dataset=paddle.io.Subset(list(np.random.default_rng(0).integers(1, 64, (12, 12))), range(12)),
)
trainer.train()
trainer.save_model()
