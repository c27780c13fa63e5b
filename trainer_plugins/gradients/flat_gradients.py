"""Gradients as views of one buffer a block, into which the backward pass adds.

Note [A flat gradient's home]
Each parameter has a fixed place in its block's buffer, its *home*. Stock leaves a parameter that has no gradient alone,
and would decay one with a gradient of zeros. So a parameter has a view of its home exactly when stock would have given
it a gradient, and by the time of the update every gradient is in its home:
1. just before the first gradient is added, a hook gives the parameter a view of zeros;
2. before the update, `collect` copies home any gradient that other code has put elsewhere, a *stray*;
3. `clear` zeroes whole buffers. The views stay, unless the caller asks for the gradients to be released.
"""

from collections.abc import Sequence

import numpy as np

from trainer_plugins.compat.native.addresses import ExpectedAddresses
from trainer_plugins.compat.paddle import grads, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.gradients import holders, kept
from trainer_plugins.gradients.gradients import Expected, Gradients
from trainer_plugins.gradients.handouts import Handouts
from trainer_plugins.gradients.scale import Scale
from trainer_plugins.hooks import gradient_hooks
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Layout


class FlatGradients(Gradients):
    """See Note [A flat gradient's home]."""

    taken = False

    def __init__(self, expected: Expected, layout: Layout, link: Link) -> None:
        self.expected, self.scale, self.layout, self._link = expected, Scale(), layout, link
        self.params = params = expected.params
        self._is_zero = np.ones(len(params), bool)  # of a parameter without a view: whether its place holds zeros
        self._is_cleared = np.zeros(len(params), bool)  # of one with a view: whether nothing has been added since
        self._may_part = False  # whether a cleared gradient may be in other hands
        inherited = {index for index, param in enumerate(params) if expected.main and holders.has_handles(param)}
        self._buffers: list[Tensor] = []
        for block in layout.blocks:  # gradients that exist already move over a block at a time
            self._buffers.append(link.zeros(block.size, expected.form))
            for index in block.params:
                self._adopt_existing(index, is_held=index in inherited)
        self._column = Blocks(self._buffers, whole=True)
        size = self._buffers[0].element_size()
        self._homes = [self._buffers[place.block].data_ptr() + place.start * size for place in layout.places]
        self._collected = ExpectedAddresses(params, of_gradients=True)
        self._present = np.zeros(len(params), bool)
        self._handouts = Handouts(params, layout, self._column)
        for index in inherited:
            self.show(index)
        self._hooks = gradient_hooks.before_accumulation(params, self._arrive)

    @property
    def column(self) -> Blocks:
        return self._column

    def collect(self) -> np.ndarray:
        """Copies home any gradient that other code has put elsewhere. See Note [Replaced tensors]."""
        if self.expected.main or not self._collected.hold():
            found = self.expected.read()
            strays = self._strays(found)
            self.expected.check(found, strays)
            for index in strays:
                self._adopt_existing(index, is_held=index in self._handouts)
            self._present = np.array([gradient is not None for gradient in found])
            self._collected.set(np.where(self._present, self._homes, 0))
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
                self._adopt_existing(index, is_held=index in self._handouts)
        return True

    def show(self, index: int) -> None:
        self._handouts.note(index)
        self._may_part |= self._is_cleared[index]

    def expire_held(self) -> None:
        self._part_from_cleared()
        for block in list(self._handouts.by_block):
            for index in self._handouts.held(block):
                if self._handouts.is_viewed(block):
                    names = (self.params[one].name for one in sorted(self._handouts.by_block[block]))
                    raise kept.stale_view(" or ".join(names))
                kept.expire(self._rebind(index))
            self._handouts.forget(block)

    def show_clip(self, factors: np.ndarray, *, everywhere: bool, by_update: bool) -> np.ndarray:
        done = np.full(len(factors), everywhere)
        if by_update and self.layout.ranks == 1:  # otherwise it multiplies this rank's shares alone
            return np.zeros_like(done)
        if not (everywhere or self._handouts.by_block):
            return done
        for block in self._handouts.by_block:
            done[self._handouts.held(block)] = True
        done &= factors != 1
        for index in np.flatnonzero(done):
            grads.scaled(self._home(index), float(factors[index]))
        return done

    def clear_one(self, index: int, *, set_to_zero: bool) -> None:
        self.before_clearing([index], set_to_zero=set_to_zero)
        super().clear_one(index, set_to_zero=set_to_zero)

    def before_clearing(self, indices: Sequence[int], *, set_to_zero: bool) -> None:
        """Cuts off from the buffer those that other code holds: see Note [A gradient in other hands].

        A released gradient is cut off now, before its values are lost. A zeroed one can wait until the next pass adds.
        """
        if not set_to_zero:
            for index in self._part(set(indices)):
                holders.empty(self._rebind(index), self.params[index])
        elif not self.expected.main:
            self._is_cleared[indices], self._may_part = True, bool(self._handouts.by_block)

    def clear(self, *, set_to_zero: bool) -> None:
        """As under stock, a parameter that has been frozen keeps the gradient that it had."""
        self.scale.reset()
        frozen = [i for i, param in enumerate(self.params) if param.stop_gradient and grads.of(param) is not None]
        everyone = range(len(self.params))
        self.before_clearing(sorted({*everyone} - {*frozen}) if frozen else everyone, set_to_zero=set_to_zero)
        found = self.expected.read()
        self._zero_except(set(frozen))
        for index in self._strays(found) if set_to_zero else everyone:
            grads.clear(self.params[index], set_to_zero=set_to_zero)
        self._is_zero[:] = [gradient is None for gradient in found] if set_to_zero else True
        self._is_zero[frozen] = False

    def release(self) -> None:
        """The views stay, as ordinary gradients that the next stock `clear_grad` lets go."""
        while self._hooks:
            self._hooks.pop().remove()
        self._buffers.clear()

    def _zero_except(self, spared: set[int]) -> None:
        """One kernel for each buffer, and one more for each run of parameters that are `spared`."""
        starts = [0] * len(self._buffers)
        for index in sorted(spared):
            place = self.layout.places[index]
            if index - 1 not in spared and place.start:
                start = starts[place.block]
                tensors.view(self._buffers[place.block], start, place.start - start).zero_()
            starts[place.block] = place.start + place.length
        for buffer, start, block in zip(self._buffers, starts, self.layout.blocks, strict=True):
            if not start:
                buffer.zero_()
            elif start < block.size:
                tensors.view(buffer, start, block.size - start).zero_()

    def _strays(self, found: Sequence[Tensor | None]) -> list[int]:
        """Gradients that other code has put somewhere else."""
        return [i for i, gradient in enumerate(found) if gradient is not None and gradient.data_ptr() != self._homes[i]]

    def _arrive(self, index: int, gradient: Tensor | None) -> None:
        self._part_from_cleared()
        param, self._is_cleared[index] = self.params[index], False
        if self.expected.main:  # the hook of `amp_master_grad` has already taken this gradient
            if (found := grads.of(param)) is not None and found.data_ptr() != self._homes[index]:
                self._adopt_existing(index)
        elif grads.of(param) is None and self.expected.fits(gradient):
            self._bind_zeros(index)

    def _part_from_cleared(self) -> None:
        if self._may_part:
            self._may_part = False
            for index in self._part(set(np.flatnonzero(self._is_cleared))):
                gradient = self._rebind(index)
                tensors.share(gradient, self._link.zeros(tensors.count(gradient), self.expected.form))
                gradient.get_tensor()._set_dims(list(self.params[index].shape))

    def _part(self, indices: set[int]) -> list[int]:
        """Moves to a new buffer each block of which other code has a view, so that the view keeps the old one.

        Returns those of `indices` whose tensor itself other code holds. The caller has to replace these.
        """
        found = []
        for block, given in list(self._handouts.by_block.items()):
            if leaving := given & indices:
                found += [index for index in leaving if holders.has_handles(self.params[index])]
                if self._handouts.is_viewed(block):
                    self._move(block)
                self._handouts.forget(block)
                for index in given - leaving:
                    self._handouts.note(index)
        return found

    def _move(self, block: int) -> None:
        """Copies a block to a new buffer, and points its parameters' gradient tensors there."""
        old = self._buffers[block]
        self._column.put(block, old.clone())
        for index in self.layout.blocks[block].params:
            gradient, home = grads.of(self.params[index]), self._home(index)
            if gradient is not None and gradient.data_ptr() == self._homes[index]:
                tensors.share(gradient, home)
            self._homes[index] = home.data_ptr()
        self._collected.forget()

    def _rebind(self, index: int) -> Tensor:
        """Gives the parameter another tensor over the same memory, and returns the one that other code holds."""
        gradient = grads.of(self.params[index])
        grads.bind(self.params[index], tensors.alias(gradient))
        return gradient

    def _bind_zeros(self, index: int) -> None:
        home = self._home(index)
        self._bind(index, home if self._is_zero[index] else home.zero_())

    def _adopt_existing(self, index: int, *, is_held: bool = False) -> None:
        gradient = grads.of(self.params[index])
        if gradient is not None and self.expected.fits(gradient):
            home = self._home(index)
            self._link.copy(home, gradient.contiguous())
            if is_held:  # its handles go along
                tensors.share(gradient, home)
                home = gradient
            self._bind(index, home)

    def _home(self, index: int) -> Tensor:
        place = self.layout.places[index]
        return tensors.view(self._buffers[place.block], place.start, place.length, self.params[index].shape)

    def _bind(self, index: int, home: Tensor) -> None:
        self._is_zero[index] = False
        grads.bind(self.params[index], home)
