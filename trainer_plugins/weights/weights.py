"""What the step asks of a lane's weights, however they are kept, and where absent weights come from."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from trainer_plugins.compat import tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.columns import Blocks, Column

T_co = TypeVar("T_co", covariant=True)


class Weights(Protocol):
    params: Sequence[Tensor]
    resident: bool  # whether the parameters always have their memory, which `column` then is

    @property
    def column(self) -> Column:
        """What an update reads and writes."""

    def check(self) -> None:
        """Takes over what other code has put in a parameter. Kernels use raw addresses, so this precedes each step."""

    def whole(self, block: int) -> AbstractContextManager[None]:
        """Inside, the block's parameters are ordinary tensors, and changes to them are kept. All ranks enter it."""
        return nullcontext()

    def release(self) -> None:
        """Leaves plain parameters behind."""
        return


class Pending(Protocol[T_co]):
    def wait(self) -> T_co:
        """The result, which kernels launched from now on may use."""


class WeightSource(Protocol):
    """Where a lane's weights are while its layers are not running."""

    column: Blocks  # what this rank stores of them

    def fetch(self, block: int) -> Pending[Tensor]:
        """Starts to bring the whole block to the device."""

    def fetch_together(self, block: int) -> Tensor:
        """The same at once, where all ranks are known to want it."""

    def fetch_to_host(self) -> list[Tensor]:
        """Every block, whole, in host memory."""

    def write_back(self, param: int, values: Tensor) -> None: ...


def check_place(param: Tensor, *, on_host: bool) -> None:
    if tensors.on_host(param) != on_host:
        raise RuntimeError(
            f"Parameter {param.name} is on {param.place}, which is not the current device. "
            "Call paddle.set_device before the model is created, or move the model there."
        )
