"""Sequence-to-sequence training with generation, from a YAML file, written as PaddleNLP's own recipes are."""

import sys
from pathlib import Path

import numpy as np
import paddle
import yaml
from paddlenlp.trainer import PdArgumentParser, Seq2SeqTrainer, Seq2SeqTrainingArguments, set_seed
from paddlenlp.transformers import T5Config, T5ForConditionalGeneration

(args,) = PdArgumentParser(Seq2SeqTrainingArguments).parse_dict(yaml.safe_load(Path(sys.argv[1]).read_text()))
paddle.set_device(args.device)
set_seed(args.seed)
config = T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, bos_token_id=0)
rows = [{"input_ids": row, "labels": row[:4]} for row in np.random.default_rng(0).integers(2, 64, (12, 8))]
trainer = Seq2SeqTrainer(
    model=T5ForConditionalGeneration(config), args=args, train_dataset=rows, compute_metrics=lambda _: {}
)
trainer.train()
trainer.save_model()
generated = trainer.predict(rows[:2], max_length=4, num_beams=1, decode_strategy="greedy_search").predictions
np.save(Path(args.output_dir, "generated.npy"), generated)
