"""What the step asks of a lane's gradients, however they are kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from trainer_plugins.compat.paddle import grads, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.gradients.scale import Scale
from trainer_plugins.memory.columns import Column
from trainer_plugins.planning.specs import SPARSE

DISTRIBUTED = "distributed"  # like SPARSE, in place of a gradient's type


class UnexpectedGradients(Exception):
    """Some gradients are sparse or of another type than the layout was made for. `forms` says which, by name."""

    def __init__(self, forms: dict[str, str]) -> None:
        super().__init__(forms)
        self.forms = forms


@dataclass(eq=False, frozen=True, kw_only=True)
class Expected:
    """The gradients that the backward pass is expected to give a lane."""

    params: Sequence[Tensor]
    form: str  # their type, or SPARSE
    main: bool  # whether they are `param.main_grad`
    axis: str | None = None  # of a mesh, along which the step averages them

    @cached_property
    def dtype(self) -> str:
        """As the stock operator gets them."""
        return grads.expected_dtype(self.params[0]) if self.form == SPARSE else self.form

    def read(self) -> list[Tensor | None]:
        """What is on the parameters now."""
        return grads.read(self.params, main=self.main)

    def fits(self, gradient: Tensor | None) -> bool:
        return gradient is not None and gradient._is_initialized() and _form(gradient) == self.form

    def check(self, found: Sequence[Tensor | None], indices: Iterable[int]) -> None:
        if self.form != SPARSE:
            forms = {index: _form(found[index]) for index in indices if found[index] is not None}
            if unexpected := {self.params[index].name: form for index, form in forms.items() if form != self.form}:
                raise UnexpectedGradients(unexpected)


def _form(gradient: Tensor) -> str:
    if not gradient.is_dense():
        return DISTRIBUTED if gradient.is_dist() else SPARSE
    return tensors.dtype_name(gradient.dtype)


class Gradients(Protocol):
    """Masks and indices are over the lane's parameters."""

    expected: Expected
    scale: Scale
    taken: bool  # whether they leave their parameters, so that the scaler and the trainer do not see them

    @property
    def column(self) -> Column: ...

    def flush(self) -> None:
        """The step's backward passes are over: finishes what they have left waiting."""
        return

    def let_leave(self) -> None:
        """Waits until those that are on their way off the device have left it."""
        return

    def begin_round(self) -> None:
        """Micro-batches are about to run side by side. Gradients that would leave the device add up there first."""
        return

    def send_round(self) -> None:
        """What has added up so far may leave."""
        return

    def end_round(self) -> None:
        """What has not been sent by now is dropped."""
        return

    def collect(self) -> np.ndarray:
        """Makes `column` hold this step's gradients, and returns which parameters have one."""

    def include(self, present: np.ndarray) -> None:
        """Gives zeros to those of the mask `present` that have no gradient here."""

    def known_squares(self) -> np.ndarray | None:
        """After `collect`: the squared norm of each of the layout's rows, or NaN where it has yet to be taken."""
        return None

    def gather_block(self, indices: Sequence[int]) -> bool:
        """During a backward pass: makes `column` hold these gradients, and zeros for those that lack, if it can."""
        return False

    def held_parameters(self) -> list[Tensor]:
        """Those whose gradient would be forgotten with this object."""
        return []

    def show(self, index: int) -> None:
        """After `collect`: makes the parameter's own gradient the true one."""
        return

    def lent_parameters(self) -> list[Tensor]:
        return []

    def recall(self) -> None:
        """Takes back what `show` has put on the parameters, with any changes."""
        return

    def is_kept(self) -> bool:
        """Whether other code holds a copy of any, which has to follow. See Note [A gradient in other hands]."""
        return False

    def multiply_kept(self, factor: float) -> None:
        return

    def expire_held(self) -> None:
        """After `recall`: the ranks are about to change the gradients in a way that those held cannot follow."""
        return

    def show_clip(self, factors: np.ndarray, *, everywhere: bool, by_update: bool) -> np.ndarray:
        """After `collect`: lets other code see the gradients multiplied by `factors`, as the stock clip leaves them.

        Args:
            everywhere: Whether code may yet ask the parameters for them, and not only read those that it holds.
            by_update: Whether the update is going to multiply `column` in place.

        Returns:
            The mask of those that `column` now holds multiplied.
        """

    def clear_one(self, index: int, *, set_to_zero: bool) -> None:
        """After `collect`."""
        grads.clear(self.expected.params[index], set_to_zero=set_to_zero)

    def multiply(self, factor: float) -> None:
        for gradient in self.expected.read():
            if gradient is not None:
                grads.scaled(gradient, factor)

    def apply_scale(self) -> None:
        """Multiplies the gradients by what `scale` has put off."""
        if self.scale.factor != 1:
            self.multiply(self.scale.take())

    def has_pending(self) -> bool:
        """Whether any has been taken since they were cleared."""
        return False

    def end_step(self) -> None:
        """The step has done with `column`."""
        return

    def clear(self, *, set_to_zero: bool) -> None: ...

    def release(self) -> None:
        """Leaves plain gradients behind."""
        return
