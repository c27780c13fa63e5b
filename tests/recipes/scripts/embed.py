"""Contrastive training of sentence embeddings, written as PaddleNLP's own recipe is."""

import sys
from dataclasses import dataclass, field

import numpy as np
import paddle
from paddlenlp.trainer import PdArgumentParser, TrainingArguments, set_seed
from paddlenlp.transformers import AutoConfig, Qwen2SentenceEmbedding
from paddlenlp.trl import EmbeddingTrainer


@dataclass
class ModelArguments:
    model_name_or_path: str = field(default=None)
    embedding_negatives_cross_device: bool = field(default=False)
    embedding_matryoshka_dims: list[int] = field(default=None)
    embedding_temperature: float = field(default=0.5)
    loss_type: str = field(default="contrastive")


def collate(rows):
    last_tokens = np.array([[number, 7] for number in range(len(rows))])
    return {
        side: {"input_ids": np.stack([row[index] for row in rows]), "embedding_indices": last_tokens}
        for index, side in enumerate(("query", "passages"))
    }


model_args, args = PdArgumentParser((ModelArguments, TrainingArguments)).parse_json_file(sys.argv[1])
paddle.set_device(args.device)
set_seed(args.seed)
config = AutoConfig.from_pretrained(model_args.model_name_or_path)
config.embedding_negatives_cross_device = False
model = Qwen2SentenceEmbedding.from_pretrained(model_args.model_name_or_path, config=config, dtype="float32")
pairs = list(np.random.default_rng(0).integers(1, 64, (16, 2, 8)))
trainer = EmbeddingTrainer(model_args=model_args, model=model, args=args, train_dataset=pairs, data_collator=collate)
trainer.train()
trainer.save_model()
