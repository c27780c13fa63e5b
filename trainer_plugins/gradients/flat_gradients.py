"""Gradients as views of one buffer a block, into which the backward pass adds."""

from collections.abc import Sequence

import numpy as np

from trainer_plugins.compat import grads, tensors
from trainer_plugins.compat.addresses import Addresses
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.gradients.gradients import Expected, Gradients
from trainer_plugins.gradients.scale import Scale
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Layout


class FlatGradients(Gradients):
    """A parameter gets its view when its gradient is about to arrive. So it has a gradient exactly when stock has."""

    taken = False

    def __init__(self, expected: Expected, layout: Layout, link: Link) -> None:
        self.expected, self.scale, self.layout, self._link = expected, Scale(), layout, link
        self.params = params = expected.params
        self._is_zero = np.ones(len(params), bool)  # of a parameter without a view: whether its place holds zeros
        self._buffers: list[Tensor] = []
        for block in layout.blocks:  # gradients that exist already move over a block at a time
            self._buffers.append(link.zeros(block.size, expected.form))
            for index in block.params:
                self._adopt_existing(index)
        self._column = Blocks(self._buffers, whole=True)
        size = self._buffers[0].element_size()
        self._homes = [self._buffers[place.block].data_ptr() + place.start * size for place in layout.places]
        self._finder, self._addresses = Addresses(params), np.zeros(0, np.int64)
        self._present = np.zeros(len(params), bool)
        self._hooks = grads.before_accumulation(params, self._arrive)

    @property
    def column(self) -> Blocks:
        return self._column

    def collect(self) -> np.ndarray:
        if self.expected.main or not np.array_equal(self._finder.of_gradients(), self._addresses):
            found = self.expected.read()
            strays = self._strays(found)
            self.expected.check(found, strays)
            for index in strays:
                self._adopt_existing(index)
            self._present = np.array([gradient is not None for gradient in found])
            self._addresses = np.where(self._present, self._homes, 0)
        return self._present.copy()

    def include(self, present: np.ndarray) -> None:
        for index in np.flatnonzero(present & ~self._present):
            if grads.of(self.params[index]) is None:
                self._bind_zeros(int(index))

    def gather_block(self, indices: Sequence[int]) -> bool:
        for index in indices:
            gradient = grads.of(self.params[index])
            if gradient is None and not self._is_zero[index]:
                self._home(index).zero_()
                self._is_zero[index] = True
            elif gradient is not None and gradient.data_ptr() != self._homes[index]:
                if not self.expected.fits(gradient):
                    return False
                self._adopt_existing(index)
        return True

    def clear(self, *, set_to_zero: bool) -> None:
        self.scale.reset()
        found = self.expected.read()
        for buffer in self._buffers:
            buffer.zero_()
        for index in self._strays(found) if set_to_zero else range(len(found)):
            grads.clear(self.params[index], set_to_zero=set_to_zero)
        self._is_zero[:] = [gradient is None for gradient in found] if set_to_zero else True

    def release(self) -> None:
        """The views stay, as ordinary gradients that the next stock `clear_grad` lets go."""
        while self._hooks:
            self._hooks.pop().remove()
        self._buffers.clear()

    def _strays(self, found: Sequence[Tensor | None]) -> list[int]:
        """Gradients that other code has put somewhere else."""
        return [i for i, gradient in enumerate(found) if gradient is not None and gradient.data_ptr() != self._homes[i]]

    def _arrive(self, index: int, gradient: Tensor | None) -> None:
        param = self.params[index]
        if self.expected.main:  # the hook of `amp_master_grad` has already taken this gradient
            if (found := grads.of(param)) is not None and found.data_ptr() != self._homes[index]:
                self._adopt_existing(index)
        elif grads.of(param) is None and self.expected.fits(gradient):
            self._bind_zeros(index)

    def _bind_zeros(self, index: int) -> None:
        home = self._home(index)
        self._bind(index, home if self._is_zero[index] else home.zero_())

    def _adopt_existing(self, index: int) -> None:
        gradient = grads.of(self.params[index])
        if gradient is not None and self.expected.fits(gradient):
            home = self._home(index)
            self._link.copy(home, gradient.contiguous())
            self._bind(index, home)

    def _home(self, index: int) -> Tensor:
        place = self.layout.places[index]
        return tensors.view(self._buffers[place.block], place.start, place.length, self.params[index].shape)

    def _bind(self, index: int, home: Tensor) -> None:
        self._is_zero[index] = False
        grads.bind(self.params[index], home)
