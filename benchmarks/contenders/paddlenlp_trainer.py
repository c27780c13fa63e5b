"""One rank of PaddleNLP's trainer on a Llama, stock or with `--auto_dp`."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.contenders import LEARNING_RATE, MAX_NORM, WEIGHT_DECAY
from benchmarks.shapes import Shape

HEAD_SIZE = 64
SEQUENCES = 4096
NEVER = 10**6


def llama(shapes: list[Shape]) -> LlamaForCausalLM:
    """The model whose parameters `transformer_shapes` lists."""
    (vocabulary, hidden), *body = shapes
    wide = max(shape[-1] for shape in body)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=wide,
        num_hidden_layers=body.count((wide, hidden)),
        num_attention_heads=hidden // HEAD_SIZE,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


class BeforeStep(TrainerCallback):
    def __init__(self, call: Callable[[], None]) -> None:
        self.call = call

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.call()


class Stock:
    def __init__(self, shapes: list[Shape], tokens: int, **flags: Any) -> None:
        paddle.set_device("cpu")
        paddle.base.core.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        args = self.arguments(
            output_dir="build/benchmarks/trainer",  # required, though nothing is saved
            device="cpu",
            max_steps=NEVER,
            logging_steps=NEVER,
            per_device_train_batch_size=1,
            learning_rate=LEARNING_RATE,
            weight_decay=WEIGHT_DECAY,
            max_grad_norm=MAX_NORM,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **flags,
        )
        model = llama(shapes)
        rows = np.random.default_rng(0).integers(1, model.config.vocab_size, (SEQUENCES, tokens + 1))
        examples = [{"input_ids": row[:-1], "labels": row[1:]} for row in rows]
        self.trainer = Trainer(model=model, args=args, train_dataset=examples)

    def arguments(self, **flags: Any) -> TrainingArguments:
        return TrainingArguments(**flags)

    def run(self, before_step: Callable[[], None]) -> None:
        self.trainer.add_callback(BeforeStep(before_step))
        self.trainer.train()


class AutoDP(Stock):
    def arguments(self, **flags: Any) -> TrainingArguments:
        # Imported here, so that the stock contender's process never loads the package.
        import trainer_plugins

        return trainer_plugins.TrainingArguments(auto_dp=True, **flags)

    def run(self, before_step: Callable[[], None]) -> None:
        from trainer_plugins import in_auto_dp_mode

        def checked() -> None:
            if not in_auto_dp_mode():
                raise RuntimeError("--auto_dp is not active, so this would time the stock trainer.")
            before_step()

        super().run(checked)
