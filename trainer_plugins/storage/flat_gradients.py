"""Gradients as views of one buffer a block, into which the backward pass adds."""

from collections.abc import Sequence

import numpy as np

from trainer_plugins.buckets import Layout
from trainer_plugins.compat import gradients, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.storage.columns import Blocks
from trainer_plugins.storage.gradients import Gradients
from trainer_plugins.storage.link import Link


class FlatGradients(Gradients):
    """A parameter gets its view when its gradient is about to arrive. So it has a gradient exactly when stock has."""

    def __init__(self, params: Sequence[Tensor], form: str, layout: Layout, link: Link) -> None:
        super().__init__(params, form, link)
        self.layout = layout
        self._is_zero = np.ones(len(params), bool)  # of a parameter without a view: whether its place holds zeros
        self._buffers: list[Tensor] = []
        for block in layout.blocks:  # gradients that exist already move over a block at a time
            self._buffers.append(link.zeros(block.size, form))
            for index in block.params:
                self._adopt_existing(index)
        self.column = Blocks(self._buffers, whole=True)
        size = self._buffers[0].element_size()
        self._homes = [self._buffers[place.block].data_ptr() + place.start * size for place in layout.places]
        self._addresses: list[int | None] = []
        self._present = np.zeros(len(params), bool)
        self._hooks = gradients.before_accumulation(params, self._arrive)

    def collect(self) -> np.ndarray:
        found = gradients.read(self.params, self.main)
        if [None if gradient is None else gradient.data_ptr() or -1 for gradient in found] != self._addresses:
            strays = self._strays(found)
            self._check_forms(strays, found)
            for index in strays:
                self._adopt_existing(index)
            self._present = np.array([gradient is not None for gradient in found])
            self._addresses = [home if has else None for home, has in zip(self._homes, self._present, strict=True)]
        return self._present.copy()

    def include(self, present: np.ndarray) -> None:
        for index in np.flatnonzero(present & ~self._present):
            if gradients.of(self.params[index]) is None:
                self._bind_zeros(int(index))

    def clear(self, set_to_zero: bool) -> None:
        found = gradients.read(self.params, self.main)
        for buffer in self._buffers:
            buffer.zero_()
        for index in self._strays(found) if set_to_zero else range(len(found)):
            gradients.clear(self.params[index], set_to_zero)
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
        if self.main:  # the hook of `amp_master_grad` has already taken this gradient
            if param.main_grad is not None and param.main_grad.data_ptr() != self._homes[index]:
                self._adopt_existing(index)
        elif gradients.of(param) is None and self._fits(gradient):
            self._bind_zeros(index)

    def _bind_zeros(self, index: int) -> None:
        home = self._home(index)
        self._bind(index, home if self._is_zero[index] else home.zero_())

    def _adopt_existing(self, index: int) -> None:
        gradient = gradients.of(self.params[index])
        if gradient is not None and self._fits(gradient):
            home = self._home(index)
            self._link.copy(home, gradient.contiguous())
            self._bind(index, home)

    def _home(self, index: int) -> Tensor:
        place = self.layout.places[index]
        return tensors.view(self._buffers[place.block], place.start, place.length, self.params[index].shape)

    def _bind(self, index: int, home: Tensor) -> None:
        self._is_zero[index] = False
        gradients.bind(self.params[index], home)
