"""Llama's output layer and loss, forward and backward. `shapes` are those of the hidden states and of the weight."""

import numpy as np
import paddle
from paddlenlp.transformers import LlamaConfig
from paddlenlp.transformers.llama.modeling import LlamaLMHead, LlamaPretrainingCriterion

from benchmarks.shapes import Shape
from trainer_plugins import loss_in_pieces


class Stock:
    def __init__(self, shapes: list[Shape], ignored: float) -> None:
        (tokens, hidden), (_, words) = shapes
        config = LlamaConfig(hidden_size=hidden, vocab_size=words, num_attention_heads=1)
        self.head, self.criterion = LlamaLMHead(config), LlamaPretrainingCriterion(config)
        self.hidden = paddle.randn([1, tokens, hidden])
        self.hidden.stop_gradient = False
        labels = np.random.default_rng(0).integers(0, words, (1, tokens))
        labels[:, : int(ignored * tokens)] = -100  # a prompt
        self.labels = paddle.to_tensor(labels)

    def refill(self) -> None:
        self.head.clear_gradients()
        self.hidden.clear_gradient()

    def step(self) -> None:
        self.criterion(self.head(self.hidden), self.labels).backward()


class InPieces(Stock):
    def step(self) -> None:
        # Qwen2.5-7B on a card of 24 GB has pieces of half as many tokens as its hidden size.
        losses = loss_in_pieces(self.head, self.hidden, self.labels, piece_tokens=self.hidden.shape[-1] // 2)
        (losses.sum() / (self.labels != -100).sum().astype("float32")).backward()
