"""Makes a resumed run see the batches and the dropout of an unbroken one."""

from typing import Any

import numpy as np
import paddle
from paddlenlp.trainer import TrainerCallback


class SeedByProgress(TrainerCallback):
    """On one rank, PaddleNLP shuffles a resumed epoch like the first, and between epochs it restores no generator."""

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        steps_an_epoch = max(1, len(kwargs["train_dataloader"]) // args.gradient_accumulation_steps)
        np.random.seed(args.seed + state.global_step // steps_an_epoch)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        paddle.seed(args.seed + state.global_step * args.world_size + args.process_index)
