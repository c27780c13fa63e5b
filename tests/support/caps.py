"""The deep Llama with batches that grow, for `--offload_auto` under a cap."""

from contextlib import nullcontext
from functools import partial

import numpy as np

from tests.support import DEEP, default_dtype, llama, make_trainer
from trainer_plugins import on_host

LENGTHS = (32, 32, 32, 128, 128)


def rows(lengths, batch=2):
    random = np.random.default_rng(0)
    found = [random.integers(1, 64, length + 1) for length in lengths for _ in range(batch)]
    return [{"input_ids": row[:-1], "labels": row[1:]} for row in found]


def built(size, dtype, hosted):
    with default_dtype(dtype), on_host() if hosted else nullcontext():
        return llama(size)


def growing(folder, dtype, size=DEEP, lengths=LENGTHS, **flags):
    """With no flag of ours, it is the stock run."""
    precision = {"bf16": True, "fp16_opt_level": "O2"} if dtype == "bfloat16" else {}
    steps = len(lengths) // flags.get("gradient_accumulation_steps", 1)
    job = {"max_steps": steps, "per_device_train_batch_size": 2, "optimizer_bucket_mb": 32, **precision, **flags}
    is_auto = "offload_auto" in flags or "offload_device_memory" in flags
    trainer = make_trainer(folder, partial(built, size, dtype, is_auto), adam_epsilon=1e-4, **job)
    trainer.train_dataset = rows(lengths)
    trainer.train()
    return trainer
