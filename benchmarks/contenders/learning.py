"""Trains the small Llama from scratch on Python's documentation, a byte a token."""

import tempfile
from pydoc_data import topics

import numpy as np
import paddle

from tests.support import SMALL, Calls, llama, make_trainer

LENGTH, BATCH, HELD_OUT, POINTS = 64, 2, 64, 5


def curve(flags: dict[str, object], seed: int, steps: int) -> list[float]:
    """The held-out loss at even intervals."""
    paddle.set_device("cpu")
    text = np.frombuffer("".join(topics.topics.values()).encode(), np.uint8).astype(np.int64)
    rows = np.unique(text[: len(text) - len(text) % (LENGTH + 1)].reshape(-1, LENGTH + 1), axis=0)
    rows = np.random.default_rng(0).permutation(rows)
    training = np.random.default_rng(seed).permutation(rows[HELD_OUT:])

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(
            folder,
            lambda: llama(SMALL, seed=seed),
            optimizer_bucket_mb=32,
            max_steps=steps,
            warmup_steps=steps // 10,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=16,
            **flags,
        )
        trainer.train_dataset, trainer.eval_dataset = (
            [{"input_ids": row[:-1], "labels": row[1:]} for row in part] for part in (training, rows[:HELD_OUT])
        )
        losses: list[float] = []

        def evaluate(state, **_) -> None:
            if state.global_step % (steps // POINTS) == 0:
                losses.append(float(trainer.evaluate()["eval_loss"]))

        trainer.add_callback(Calls(on_step_end=evaluate))
        trainer.train()
    return losses
