"""The inside of a model from `dist.to_static`."""

from typing import Any

from trainer_plugins.compat.paddle.pir import Program
from trainer_plugins.compat.paddle.tensors import Tensor


def training_program(model: Any) -> Program:
    """Builds it if need be, and leaves the model in training mode."""
    model.train()
    if model._engine._job_plan is not None:
        raise ValueError("The model runs as a plan of several programs. Turn off its pipeline and gradient merge.")
    return current_program(model)


def current_program(model: Any) -> Program:
    return model._engine.main_program


def parameters(model: Any) -> list[Tensor]:
    return [param for param in model._engine._model.parameters() if param.is_dense()]
