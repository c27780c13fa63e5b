"""Models and runs with weights and activations on the host."""

import numpy as np
import paddle
from paddle import nn

from tests.support import Tokens, make_trainer, outcome
from trainer_plugins import on_host

STREAMED = {"offload_parameters": True, "offload_activations": True}


def hosted(build):
    def make():
        with on_host():
            return build()

    return make


def trained(folder, model, **flags):
    paddle.distributed.fleet.meta_parallel.get_rng_state_tracker().reset()
    trainer = make_trainer(
        folder, model, **{"adam_epsilon": 1e-3, "per_device_train_batch_size": 2, "max_steps": 3, **flags}
    )
    trainer.train_dataset = Tokens(length=24)
    trainer.train()
    # The gradient of an attention's key bias is zero, but for rounding.
    return {name: value for name, value in outcome(trainer).items() if np.linalg.norm(value) > 1e-7 or not value.any()}


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, hidden):
        return hidden + self.second(self.first(hidden).tanh())


class Network(nn.Layer):
    def __init__(self, block=Block, layers=2):
        paddle.seed(7)
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 64), nn.Linear(64, 64)
        self.blocks = nn.LayerList(block() for _ in range(layers))

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = self.run(block, hidden)
        return (nn.functional.cross_entropy(self.head(hidden), labels),)

    def run(self, block, hidden):
        return block(hidden)
