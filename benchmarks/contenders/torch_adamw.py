"""torch's fused AdamW."""

import torch

from benchmarks.contenders import LEARNING_RATE, WEIGHT_DECAY
from benchmarks.shapes import Shape, count


class Fused:
    """Over one flat tensor, so that it starts its threads only once a step."""

    def __init__(self, shapes: list[Shape]) -> None:
        self.weights = torch.full([count(shapes)], 0.02)
        self.weights.grad = torch.empty_like(self.weights)
        self.noise = torch.randn(2**20)
        self.optimizer = torch.optim.AdamW([self.weights], lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def refill(self) -> None:
        tile(self.noise, self.weights.grad)

    def step(self) -> None:
        self.optimizer.step()


class Separate:
    """A tensor for each shape, as a model has them."""

    def __init__(self, shapes: list[Shape]) -> None:
        self.weights = [torch.full(shape, 0.02) for shape in shapes]
        self.gradients = {shape: torch.randn(shape) for shape in set(shapes)}
        for weight in self.weights:
            weight.grad = torch.empty_like(weight)
        self.optimizer = torch.optim.AdamW(self.weights, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def refill(self) -> None:
        for weight in self.weights:
            weight.grad.copy_(self.gradients[tuple(weight.shape)])

    def step(self) -> None:
        self.optimizer.step()


def tile(pattern: torch.Tensor, out: torch.Tensor) -> None:
    for piece in out.split(len(pattern)):
        piece.copy_(pattern[: len(piece)])
