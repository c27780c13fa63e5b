"""The plain trainer on a saved model, written as PaddleNLP's own recipes are."""

import sys
from dataclasses import dataclass, field

import numpy as np
import paddle
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments, set_seed
from paddlenlp.transformers import AutoModelForCausalLM


@dataclass
class ModelArguments:
    model_name_or_path: str = field(default=None)


model_args, args = PdArgumentParser((ModelArguments, TrainingArguments)).parse_json_file(sys.argv[1])
paddle.set_device(args.device)
set_seed(args.seed)
model = AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path, dtype="float32")
rows = [{"input_ids": row[:-1], "labels": row[1:]} for row in np.random.default_rng(0).integers(1, 64, (16, 9))]
trainer = Trainer(model=model, args=args, train_dataset=rows)
trainer.train()
trainer.save_model()
