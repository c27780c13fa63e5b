"""paddleformers' SFT trainer in its default formats, used as its own workflow uses it."""

import sys
from types import SimpleNamespace

import numpy as np
import paddle
from paddleformers.cli.train.sft.sft_config import SFTConfig
from paddleformers.cli.train.sft.sft_trainer import SFTTrainer
from paddleformers.trainer import PdArgumentParser, set_seed
from paddleformers.transformers import AutoModelForCausalLM


def collate(rows):
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


(args,) = PdArgumentParser(SFTConfig).parse_args_into_dataclasses(sys.argv[2:])
paddle.set_device(args.device)
set_seed(args.seed)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
rows = [{"input_ids": row[:-1], "labels": row[1:]} for row in np.random.default_rng(0).integers(1, 64, (8, 5))]
trainer = SFTTrainer(
    model=model,
    args=args,
    tokenizer=SimpleNamespace(save_pretrained=lambda folder: None),
    data_collator=collate,
    train_dataset=paddle.io.Subset(rows, range(8)),
)
trainer.train()
trainer.save_model(last_fc_to_hf=True)
