"""DeepSpeedCPUAdam over one flat partition, as ZeRO-Offload holds it."""

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

from benchmarks.contenders import LEARNING_RATE, MAX_NORM, WEIGHT_DECAY
from benchmarks.contenders.torch_adamw import tile
from benchmarks.shapes import Shape, count


class Float32:
    """28 bytes a parameter."""

    def __init__(self, shapes: list[Shape]) -> None:
        self.weights = torch.full([count(shapes)], 0.02)
        self.weights.grad = torch.empty_like(self.weights)
        self.noise = torch.randn(2**20)
        self.optimizer = DeepSpeedCPUAdam([self.weights], lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def refill(self) -> None:
        tile(self.noise, self.weights.grad)

    def step(self) -> None:
        self.optimizer.step()


class Bfloat16(Float32):
    """Norm (2 bytes a parameter), scale (8), step (28) and cast (6).

    The step needs fp32 gradients. Widening them is not timed, because ZeRO does it as they leave the device.
    """

    def __init__(self, shapes: list[Shape]) -> None:
        super().__init__(shapes)
        self.half_weights = self.weights.bfloat16()
        self.half_gradients = torch.empty_like(self.half_weights)

    def refill(self) -> None:
        super().refill()
        self.half_gradients.copy_(self.weights.grad)

    def clipping_scale(self) -> float:
        return min(1.0, MAX_NORM / torch.linalg.vector_norm(self.half_gradients).item())

    def step(self) -> None:
        self.weights.grad.mul_(self.clipping_scale())
        self.optimizer.step()
        self.half_weights.copy_(self.weights)


class Bfloat16Folded(Bfloat16):
    """Norm (2 bytes a parameter), then one pass that scales, steps and casts (30): DeepSpeed's fastest form."""

    def step(self) -> None:
        if self.optimizer.copy_supported():
            cast = (len(self.weights), lambda _, start, size: self.half_weights[start : start + size], lambda *_: None)
            self.optimizer.step(grad_scale=self.clipping_scale(), bf16_copy=cast)
        else:  # DeepSpeed's AVX2 kernel folds in the scale alone
            self.optimizer.step(grad_scale=self.clipping_scale())
            self.half_weights.copy_(self.weights)
