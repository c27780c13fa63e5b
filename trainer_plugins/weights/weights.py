"""What the step asks of a lane's weights, however they are kept, and where absent weights come from."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

import numpy as np

from trainer_plugins.compat import tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.columns import Blocks, Column

T_co = TypeVar("T_co", covariant=True)


class Weights(Protocol):
    params: Sequence[Tensor]

    @property
    def column(self) -> Column:
        """What an update reads and writes."""

    def check(self) -> None:
        """Takes over what other code has put in a parameter. Kernels use raw addresses, so this precedes each step."""
        return

    def expect_update(self, active: np.ndarray) -> dict[int, Future[None]] | None:
        """If the update may run beside the next pass: a future for each active parameter, which its readers await."""
        return None

    def whole(self, block: int) -> AbstractContextManager[None]:
        """Inside, the block's parameters are ordinary tensors, and changes to them are kept. All ranks enter it."""
        return nullcontext()

    def release(self) -> None:
        """Leaves plain parameters behind."""
        return


class Pending(Protocol[T_co]):
    def wait(self) -> T_co:
        """The result, which kernels launched from now on may use."""

    def cancel(self) -> None:
        """It is not wanted after all."""


class WeightSource(Protocol):
    """Where a lane's weights are while its layers are not running."""

    column: Blocks  # what this rank stores of them

    def fetch(self, block: int) -> Pending[Tensor]:
        """Starts to bring the whole block to the device."""

    def fetch_together(self, block: int) -> Tensor:
        """The same at once, where all ranks are known to want it."""

    def read(self, param: int, start: int, length: int) -> Tensor:
        """Elements of a parameter, in host memory."""

    def write_back(self, param: int, values: Tensor) -> None:
        """Keeps what other code has made of a parameter."""

    def store(self, param: int, values: Tensor) -> None:
        """The same at once, where all ranks are known to have these values."""


def check_place(param: Tensor, *, on_host: bool) -> None:
    if tensors.on_host(param) != on_host:
        raise RuntimeError(
            f"Parameter {param.name} is on {param.place}, which is not the current device. "
            "Call paddle.set_device before the model is created, or move the model there."
        )


def check_form(param: Tensor, form: str) -> None:
    if tensors.form(param) != form:
        raise RuntimeError(
            f"Parameter {param.name} changed from {form} to {tensors.form(param)} during training, so its "
            "optimizer state no longer fits it. Change it before the optimizer is created."
        )
