"""Where the gradients are, and which parameters have one."""

from collections.abc import Sequence

import numpy as np
import paddle

from trainer_plugins.compat import gradients, meshes, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.storage.columns import Column, Separate
from trainer_plugins.storage.link import Link

SPARSE, DISTRIBUTED = "sparse", "distributed"


class UnexpectedGradients(Exception):
    """Some gradients are sparse or of another type than the layout was made for. `forms` says which, by name."""

    def __init__(self, forms: dict[str, str]) -> None:
        super().__init__(forms)
        self.forms = forms


class Gradients:
    """Each gradient in the memory that the backward pass gave it. `form` is their type, or SPARSE."""

    taken = False  # whether they have left their parameters, so that the scaler and the trainer do not see them
    factor = 1.0  # what they still have to be multiplied by
    unchecked = False  # whether the scaler has left the search for an overflow to the step
    pending = False  # whether any has been taken since they were cleared
    axis: str | None = None  # of a mesh, along which the step averages them

    def __init__(self, params: Sequence[Tensor], form: str, link: Link) -> None:
        self.params, self.form, self._link = params, form, link
        self.dtype = gradients.expected_dtype(params[0]) if form == SPARSE else form  # as the stock operator gets them
        self.main = gradients.has_main_grad(params[0])
        self._found: list[Tensor | None] = []
        self.column: Column = Separate(self._found, self.dtype, not link.remote)

    def collect(self) -> np.ndarray:
        """Makes `column` hold this step's gradients, and returns which parameters have one."""
        found = gradients.read(self.params, self.main)
        for index, gradient in enumerate(found):
            if gradient is not None and gradient.is_dist():
                found[index] = meshes.own_gradient(self.params[index], gradient, self.axis)
        self._check_forms(range(len(found)), found)
        if self.form != SPARSE:
            tensors.make_contiguous(gradient for gradient in found if gradient is not None)
        self._found[:] = found
        return np.array([gradient is not None for gradient in found])

    def include(self, present: np.ndarray) -> None:
        """Gives zeros to those of the mask `present` that have no gradient here."""
        for index in np.flatnonzero(present):
            if gradients.of(param := self.params[index]) is None:
                gradients.bind(param, meshes.like(param, paddle.zeros(tensors.own_shape(param), self.dtype)))

    def include_names(self, names: set[str]) -> None:
        if names:
            self.include(np.array([param.name in names for param in self.params]))

    def held_parameters(self) -> list[Tensor]:
        """Those whose gradient would be forgotten with this object."""
        return []

    def end_step(self) -> None:
        self._found.clear()

    def clear(self, set_to_zero: bool) -> None:
        for param in self.params:
            gradients.clear(param, set_to_zero)

    def release(self) -> None:
        """Leaves plain gradients behind."""

    def _fits(self, gradient: Tensor | None) -> bool:
        return gradient is not None and _form(gradient) == self.form

    def _check_forms(self, indices: Sequence[int], found: Sequence[Tensor | None]) -> None:
        if self.form == SPARSE:
            return
        forms = {index: _form(found[index]) for index in indices if found[index] is not None}
        unexpected = {self.params[index].name: form for index, form in forms.items() if form != self.form}
        if unexpected:
            raise UnexpectedGradients(unexpected)


def _form(gradient: Tensor) -> str:
    if not gradient.is_dense():
        return DISTRIBUTED if gradient.is_dist() else SPARSE
    return tensors.dtype_name(gradient.dtype)
