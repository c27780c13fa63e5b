"""Gradients that leave their parameter as soon as the backward pass has finished them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import compress

import numpy as np

from trainer_plugins.compat.paddle import devices, grads, meshes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.gradients import holders
from trainer_plugins.gradients.borrowed_gradients import BorrowedGradients
from trainer_plugins.gradients.detaching import Detacher
from trainer_plugins.gradients.gradients import Expected, Gradients
from trainer_plugins.gradients.host_sums import HostSums
from trainer_plugins.gradients.round_sums import RoundSums
from trainer_plugins.gradients.scale import Scale
from trainer_plugins.gradients.sums import Sums
from trainer_plugins.hooks import gradient_hooks
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Layout, Span


class TakenGradients(Gradients):
    """A parameter that has had a gradient keeps one, of zeros, until `clear(False)`: that is the stock rule."""

    taken = True

    def __init__(self, expected: Expected, layout: Layout, sums: Sums, link: Link, *, wrapped: bool) -> None:
        self.expected, self.scale, self.layout, self.sums = expected, Scale(), layout, sums
        self.params, self._link = expected.params, link
        self._borrowed = BorrowedGradients(expected, link, self._changed)
        self.held = np.zeros(len(self.params), bool)
        self._pending = self._released = False
        self._is_cleared = np.ones(len(self.params), bool)  # whether nothing has been added since
        self._dtypes = list(map(grads.expected_dtype, self.params))
        self._clip_due: np.ndarray | None = None  # what the last step's clip would have multiplied each by
        # Those that an earlier step, or none, has left on their parameters and in other hands.
        self._inherited = {index for index, param in enumerate(self.params) if expected.main and holders.is_held(param)}
        self._add: Callable[[Span, Tensor], None] = sums.add
        self._round: RoundSums[int] | None = None
        self._round_rows: RoundSums[tuple[HostSums, int, int]] | None = None  # by parameter and row
        self._sent_dtype = sums.column.dtype if sums.column.whole else expected.form  # of a round's sums
        self._detacher = Detacher(self.params, wrapped=wrapped)
        gradient_hooks.after_accumulation(self.params, self._on_gradient)

    @property
    def column(self) -> Blocks:
        return self.sums.column

    def collect(self) -> np.ndarray:
        self.sums.finish()
        self.include(self.held)
        return self.held & [not param.stop_gradient for param in self.params]

    def flush(self) -> None:
        """Takes the gradients that no hook has seen: those assigned by hand, or older than this object."""
        for index, gradient in enumerate(self.expected.read()):
            if gradient is not None:
                self._take(index, gradient)

    def let_leave(self) -> None:
        self.collect()

    def begin_round(self) -> None:
        if self.column.on_host or not self.column.whole:  # the others add up where they are
            self._round, self._round_rows = RoundSums(self._send_sum), RoundSums(self._send_row)

    def send_round(self) -> None:
        if self._round and self._round_rows and (self._round.has_any() or self._round_rows.has_any()):
            with self._burst():
                self._round.send_all()
                self._round_rows.send_all()

    def end_round(self) -> None:
        self._round = self._round_rows = None

    def include(self, present: np.ndarray) -> None:
        self.held |= present
        if self.column.whole:
            self.sums.include(list(compress(self.layout.places, present)))

    def known_squares(self) -> np.ndarray | None:
        return self.sums.squares()

    def gather_block(self, indices: Sequence[int]) -> bool:
        return not (self._detacher.busy or self.is_kept())

    def end_step(self) -> None:
        self.sums.forget_squares()

    def show(self, index: int) -> None:
        if self._is_cleared[index] and grads.expected_dtype(self.params[index]) != self._dtypes[index]:
            return  # other code has cast the parameter for a while, and it would refuse the zeros
        if self.held[index] and index not in self._borrowed and grads.of(self.params[index]) is None:
            self._borrowed.lend(index, self._searched(index))

    def lent_parameters(self) -> list[Tensor]:
        return [param for index, param in enumerate(self.params) if index in self._borrowed]

    def recall(self) -> None:
        self._borrowed.recall()

    def is_kept(self) -> bool:
        return bool(self._borrowed.kept.indices())

    def multiply_kept(self, factor: float) -> None:
        self._borrowed.kept.multiply(np.full(len(self.params), factor))

    def expire_held(self) -> None:
        self._inherited.clear()
        for index in self._borrowed.kept.indices():
            if self._is_replaced_next(index):
                self._borrowed.kept.pop(index)
            else:
                self._borrowed.kept.expire(index)

    def show_clip(self, factors: np.ndarray, *, everywhere: bool, by_update: bool) -> np.ndarray:
        self._borrowed.kept.multiply(factors)
        self._clip_due = None if by_update else factors
        return np.zeros(len(factors), bool)

    def clear_one(self, index: int, *, set_to_zero: bool) -> None:
        self._borrowed.clear(index, set_to_zero=set_to_zero)
        self._is_cleared[index] = True
        super().clear_one(index, set_to_zero=set_to_zero)
        if self.held[index]:
            if self.scale.unchecked:
                self._searched(index)
            self._write(index, devices.host_zeros(self.layout.places[index].length, self.column.dtype))
            self.held[index] = set_to_zero

    def multiply(self, factor: float) -> None:
        self.flush()
        self.scale.multiply(factor)
        self.multiply_kept(factor)

    def apply_scale(self) -> None:
        if self._clip_due is not None:
            self._apply_clip(self._clip_due)
        if self.scale.factor != 1:
            self.sums.multiply(self.scale.take())

    def has_pending(self) -> bool:
        return self._pending

    def held_parameters(self) -> list[Tensor]:
        return [self.params[index] for index in np.flatnonzero(self.held)]

    def clear(self, *, set_to_zero: bool) -> None:
        self._borrowed.clear(set_to_zero=set_to_zero)
        self._is_cleared[:], self._clip_due = True, None
        for index, gradient in enumerate(self.expected.read()):
            if gradient is not None:  # assigned by hand
                self.held[index] = True
                grads.unbind(self.params[index])
        self.sums.clear()
        self.scale.reset()
        self._pending = False
        if not set_to_zero:
            self.held[:] = False

    def release(self) -> None:
        self._released = True
        self._detacher.release()
        self.clear(set_to_zero=True)
        self.sums.column.free()
        for index in self._borrowed.kept.indices():  # master gradients, which stay their parameters' own
            grads.bind(self.params[index], self._borrowed.kept.pop(index)[0])

    def add_rows(self, sums: HostSums, index: int, numbers: np.ndarray, values: Tensor) -> None:
        """Adds a gradient that is zero but for some rows. `sums` are its own, which have to be whole."""
        self.held[index] = self._pending = True
        if self._round_rows and len(numbers) == 1:  # an expert, at which the micro-batches meet
            return self._round_rows.add((sums, index, int(numbers[0])), values.contiguous())
        sums.add_rows(self.layout.places[index], numbers, values.contiguous())
        self._after_adding(index)

    def _send_row(self, key: tuple[HostSums, int, int], values: Tensor) -> None:
        sums, index, number = key
        sums.add_rows(self.layout.places[index], np.array([number]), values)
        self._after_adding(index)

    def _changed(self, index: int, values: Tensor | None) -> None:
        if values is None:
            self.clear_one(index, set_to_zero=False)
        else:
            self._pending = True
            if index in self._borrowed.kept:  # it has followed what the sums have put off
                self.sums.finish()
                self.apply_scale()
            self._write(index, tensors.converted(values, self.column.dtype))

    def _searched(self, index: int) -> Tensor:
        values = self._read(index)
        self.scale.search(tensors.as_array(values))
        return values

    def _read(self, index: int) -> Tensor:
        return self._link.to_host(self.column.view(self.layout.places[index]))

    def _write(self, index: int, values: Tensor) -> None:
        self.sums.forget_squares()
        self._link.copy(self.column.view(self.layout.places[index]), values)

    def _on_gradient(self, index: int) -> None:
        if not (self._released or self._detacher.busy) and (gradient := self._detacher.find(index)) is not None:
            self._take(index, gradient)

    def _take(self, index: int, gradient: Tensor) -> None:
        if gradient.is_selected_rows():
            raise ValueError(
                f"The gradient of {self.params[index].name} is sparse, so it cannot be offloaded or sharded. "
                "Make it dense, or train without --offload_gradients and at a sharding level of 0."
            )
        own = meshes.own_gradient(self.params[index], gradient, self.expected.axis) if gradient.is_dist() else gradient
        self.held[index] = self._pending = True
        fits = tensors.dtype_name(own.dtype) == self.expected.form
        values = own.contiguous() if fits else own.astype(self.expected.form).contiguous()
        self._detacher.detach(index, gradient)
        if index in self._inherited:
            self._inherited.remove(index)
            self._borrowed.kept.add(index, gradient, 0)
        if self._round:
            return self._round.add(index, values)
        self._add(self.layout.places[index], values)
        self._after_adding(index)

    def _burst(self) -> AbstractContextManager[None]:
        return self.sums.burst()

    def _send_sum(self, index: int, values: Tensor) -> None:
        fits = tensors.dtype_name(values.dtype) == self._sent_dtype
        self._add(self.layout.places[index], values if fits else values.astype(self._sent_dtype))
        self._after_adding(index)

    def _after_adding(self, index: int) -> None:
        """Only on one rank is a gradient still kept by now."""
        if index in self._borrowed.kept:
            if self._is_replaced_next(index):
                self._borrowed.kept.pop(index)
            else:
                self.sums.finish()
                self._borrowed.kept.assign(index, self._read(index))
        self._is_cleared[index] = False

    def _is_replaced_next(self, index: int) -> bool:
        """Whether stock would give the parameter a new tensor, and not add to the one that it has."""
        return self._is_cleared[index] and not self.expected.main

    def _apply_clip(self, factors: np.ndarray) -> None:
        """Code goes on with the gradients of a step that has ended, as a plain loop may before it clears them."""
        self._clip_due = None
        self.sums.finish()
        self.sums.forget_squares()
        for index in np.flatnonzero(factors != 1):
            for span in [self.layout.places[index]] if self.column.whole else self.layout.segments[index]:
                values = self._link.host_copy(part := self.column.view(span))
                array = tensors.as_array(values)
                np.multiply(array, factors[index], array, dtype=np.float64, casting="unsafe")
                self._link.copy(part, values)
