"""What residency asks of tensors that have memory on the device only for a while."""

from collections.abc import Sequence
from typing import Protocol

from trainer_plugins.compat.interception import Effect
from trainer_plugins.compat.tensors import Tensor


class Fetched(Protocol):
    """One or more tensors that come and go together."""

    params: Sequence[Tensor]
    size: int  # in bytes
    is_present: bool

    def start(self) -> None:
        """Starts to fetch them. They are neither present nor on their way."""

    def wait(self) -> None:
        """Gives them the memory that was started."""

    def cancel(self) -> None:
        """What was started is not wanted after all."""

    def drop(self) -> None:
        """Keeps any changes, and makes them absent."""

    def is_viewed(self) -> bool:
        """While present: whether other code, or a gradient graph, has a view of their memory."""

    def expect(self, param: Tensor, effect: Effect) -> None:
        """While present: a method of one of them is about to run."""

    def after_write(self, param: Tensor) -> None:
        """A method that writes has run, and may have given the tensor other memory."""

    def read(self, param: Tensor, start: int, length: int) -> Tensor:
        """While absent: elements of one of them, in host memory."""

    def keep_changes(self) -> None:
        """Takes over all that other code has made of them."""

    def refresh(self) -> None:
        """While present: brings them up to date after a step, in place."""
