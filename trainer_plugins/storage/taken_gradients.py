"""Gradients that leave their parameter as soon as the backward pass has finished them."""

from collections.abc import Sequence

import numpy as np

from trainer_plugins.buckets import Layout
from trainer_plugins.compat import gradients, meshes
from trainer_plugins.compat.taking import Taker
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.storage.columns import Blocks
from trainer_plugins.storage.gradients import Gradients
from trainer_plugins.storage.link import Link
from trainer_plugins.storage.sums import Sums


class TakenGradients(Gradients):
    """A parameter that has had a gradient keeps one, of zeros, until `clear(False)`: that is the stock rule."""

    column: Blocks
    taken = True

    def __init__(
        self, params: Sequence[Tensor], form: str, layout: Layout, sums: Sums, link: Link, wrapped: bool
    ) -> None:
        super().__init__(params, form, link)
        self.layout, self.sums, self.column = layout, sums, sums.column
        self.held = np.zeros(len(params), bool)
        self._released = False
        self._taker = Taker(params, wrapped)
        gradients.after_accumulation(params, self._on_gradient)

    def collect(self) -> np.ndarray:
        self.flush()
        self.sums.finish()
        self.include(self.held)
        return self.held & [not param.stop_gradient for param in self.params]

    def flush(self) -> None:
        """Takes the gradients that no hook has seen: those assigned by hand, or older than this object."""
        for index, gradient in enumerate(gradients.read(self.params, self.main)):
            if gradient is not None:
                self._take(index, gradient)

    def include(self, present: np.ndarray) -> None:
        self.held |= present
        for index in np.flatnonzero(present) if self.column.whole else ():
            self.sums.include(self.layout.places[index])

    def include_names(self, names: set[str]) -> None:
        self.held |= [param.name in names for param in self.params]

    def held_parameters(self) -> list[Tensor]:
        return [self.params[index] for index in np.flatnonzero(self.held)]

    def clear(self, set_to_zero: bool) -> None:
        self.sums.clear()
        self.factor, self.unchecked, self.pending = 1.0, False, False
        if not set_to_zero:
            self.held[:] = False

    def release(self) -> None:
        self._released = True
        self._taker.release()
        self.clear(set_to_zero=True)
        self.sums.column.free()

    def _on_gradient(self, index: int) -> None:
        if not self._released and not self._taker.busy:
            self._arrive(index)

    def _arrive(self, index: int) -> None:
        if (gradient := self._taker.find(index)) is not None:
            self._take(index, gradient)

    def _take(self, index: int, gradient: Tensor) -> None:
        if gradient.is_selected_rows():
            raise ValueError(
                f"The gradient of {self.params[index].name} is sparse, so it cannot be offloaded or sharded. "
                "Make it dense, or train without --offload_gradients and at a sharding level of 0."
            )
        own = meshes.own_gradient(self.params[index], gradient, self.axis)
        self.held[index] = self.pending = True
        values = own.contiguous() if self._fits(own) else own.astype(self.form).contiguous()
        self._taker.take(index, gradient)
        self._add(index, values)

    def _add(self, index: int, values: Tensor) -> None:
        self.sums.add(self.layout.places[index], values)
