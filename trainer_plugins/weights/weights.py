"""What the step asks of a lane's weights, however they are kept."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory.columns import Column


class Weights(Protocol):
    params: Sequence[Tensor]

    @property
    def column(self) -> Column:
        """What an update reads and writes."""

    def check(self) -> None:
        """Takes over what other code has put in a parameter. Kernels use raw addresses, so this precedes each step."""
        return

    def expect_update(self, active: np.ndarray) -> dict[int, Future[None]] | None:
        """If the update may run beside the next pass: futures, by the parameter after whose update each is due."""
        return None

    def whole(self, block: int) -> AbstractContextManager[None]:
        """Inside, the block's parameters are ordinary tensors, and changes to them are kept. All ranks enter it."""
        return nullcontext()

    def release(self) -> None:
        """Leaves plain parameters behind."""
        return


def check_place(param: Tensor, *, on_host: bool) -> None:
    if tensors.on_host(param) != on_host:
        raise RuntimeError(
            f"Parameter {param.name} is on {param.place}, which is not the current device. "
            "Call paddle.set_device before the model is created, or move the model there."
        )
