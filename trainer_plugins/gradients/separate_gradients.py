"""Each gradient in the memory that the backward pass gave it."""

import numpy as np
import paddle

from trainer_plugins.compat.paddle import grads, meshes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.gradients import holders
from trainer_plugins.gradients.gradients import Expected, Gradients
from trainer_plugins.gradients.scale import Scale
from trainer_plugins.memory.columns import Separate
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.specs import SPARSE


class SeparateGradients(Gradients):
    taken = False

    def __init__(self, expected: Expected, link: Link) -> None:
        self.expected, self.scale = expected, Scale()
        self._found: list[Tensor | None] = []
        self._column = Separate(self._found, expected.dtype, on_host=not link.remote)

    @property
    def column(self) -> Separate:
        return self._column

    def collect(self) -> np.ndarray:
        expected, found = self.expected, self.expected.read()
        for index, gradient in enumerate(found):
            if gradient is not None and gradient.is_dist():
                found[index] = meshes.own_gradient(expected.params[index], gradient, expected.axis)
        expected.check(found, range(len(found)))
        if expected.form != SPARSE:
            tensors.make_contiguous(gradient for gradient in found if gradient is not None)
        self._found[:] = found
        return np.array([gradient is not None for gradient in found])

    def include(self, present: np.ndarray) -> None:
        for index in np.flatnonzero(present):
            if grads.of(param := self.expected.params[index]) is None:
                grads.bind(param, meshes.like(param, paddle.zeros(tensors.own_shape(param), self.expected.dtype)))

    def show_clip(self, factors: np.ndarray, *, everywhere: bool, by_update: bool) -> np.ndarray:
        done = np.zeros(len(factors), bool)
        for index in () if by_update or self.expected.form == SPARSE else np.flatnonzero(factors != 1):
            if everywhere or (not self.expected.params[index].is_dist() and self._is_held(index)):
                grads.scaled(self._found[index], float(factors[index]))
                done[index] = True
        return done

    def _is_held(self, index: int) -> bool:
        """Whether other code holds the gradient. Our own handle would count as well, so it is dropped meanwhile."""
        self._found[index], param = None, self.expected.params[index]
        is_held = holders.is_held(param)
        self._found[index] = grads.of(param)
        return is_held

    def end_step(self) -> None:
        self._found.clear()

    def clear(self, *, set_to_zero: bool) -> None:
        self.scale.reset()
        for param in self.expected.params:
            grads.clear(param, set_to_zero=set_to_zero)
