"""Paddle's AdamW over separate tensors, stock or with a callback."""

import os

import paddle

from benchmarks.contenders import LEARNING_RATE, MAX_NORM, WEIGHT_DECAY
from benchmarks.shapes import Shape


class Stock:
    def __init__(self, shapes: list[Shape], dtype: str = "float32", clip: bool = False) -> None:
        paddle.set_device("cpu")
        paddle.base.core.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        start = paddle.nn.initializer.Constant(0.02)
        self.parameters = [paddle.create_parameter(shape, dtype, default_initializer=start) for shape in shapes]
        self.gradients = {shape: paddle.randn(shape).astype(dtype) for shape in set(shapes)}
        self.optimizer = paddle.optimizer.AdamW(
            LEARNING_RATE,
            parameters=self.parameters,
            weight_decay=WEIGHT_DECAY,
            grad_clip=paddle.nn.ClipGradByGlobalNorm(MAX_NORM) if clip else None,
            multi_precision=dtype != "float32",
        )

    def refill(self) -> None:
        for parameter in self.parameters:
            parameter.grad = self.gradients[tuple(parameter.shape)]  # copies

    def step(self) -> None:
        self.optimizer.step()


class Offloaded(Stock):
    def __init__(self, shapes: list[Shape], dtype: str = "float32", clip: bool = False, bits: int = 32) -> None:
        # Imported here, so that the stock contender's process never loads the package.
        from trainer_plugins import OffloadCallback

        super().__init__(shapes, dtype, clip)
        OffloadCallback(state_bits=bits).on_train_begin(None, None, None, optimizer=self.optimizer)


class Flattened(Stock):
    def __init__(self, shapes: list[Shape], clip: bool = False) -> None:
        from trainer_plugins import NpuFlattenCallback

        super().__init__(shapes, clip=clip)
        NpuFlattenCallback().on_train_begin(None, None, None, optimizer=self.optimizer)


class MultiTensor(Stock):
    def __init__(self, shapes: list[Shape]) -> None:
        super().__init__(shapes)
        self.optimizer = paddle.optimizer.Adam(LEARNING_RATE, parameters=self.parameters, use_multi_tensor=True)
