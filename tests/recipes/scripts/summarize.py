"""Sequence-to-sequence training with generation, from a YAML file, written as PaddleNLP's own recipes are."""

import sys
from pathlib import Path

import numpy as np
import paddle
import yaml
from paddlenlp.trainer import PdArgumentParser, Seq2SeqTrainer, Seq2SeqTrainingArguments, set_seed
from paddlenlp.transformers import T5ForConditionalGeneration

job = yaml.safe_load(Path(sys.argv[1]).read_text())
(args,) = PdArgumentParser(Seq2SeqTrainingArguments).parse_dict(job)
paddle.set_device(args.device)
set_seed(args.seed)
model = T5ForConditionalGeneration.from_pretrained(job["model_name_or_path"])
rows = [{"input_ids": row, "labels": row[:4]} for row in np.random.default_rng(0).integers(2, 64, (12, 8))]
trainer = Seq2SeqTrainer(model=model, args=args, train_dataset=rows, compute_metrics=lambda _: {})
trainer.train()
trainer.save_model()
generated = trainer.predict(rows[:2], max_length=4, num_beams=1, decode_strategy="greedy_search").predictions
np.save(Path(args.output_dir, "generated.npy"), generated)
