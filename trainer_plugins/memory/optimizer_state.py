"""The optimizer state of a set of parameters: creating it, loading it and showing it as stock tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.compat.paddle.slots import Slot
from trainer_plugins.compat.paddle.tensors import Tensor, shaped
from trainer_plugins.foundation import dtypes, mapped, progress
from trainer_plugins.memory.columns import Column
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.stores import Store
from trainer_plugins.planning.layout import Layout, Span
from trainer_plugins.planning.specs import MASTER


class State:
    """As in stock training, a parameter has state from its first gradient on.

    Large slots live in the store. The small slots named in `powers` live in arrays with a value for each parameter,
    which a step advances without asking the device. Any other small slot is a tensor where stock would put it.
    """

    def __init__(
        self, layout: Layout, slots: Sequence[Sequence[Slot]], powers: Sequence[str], store: Store, link: Link
    ) -> None:
        self.layout, self.slots, self.store, self._link = layout, slots, store, link
        self.exists = np.zeros(len(slots), bool)
        self._written = np.zeros(len(slots), bool)  # the others still hold zeros
        self.powers = {slot.name: np.zeros(len(slots), slot.dtype) for slot in slots[0] if slot.name in powers}
        self._small: list[dict[str, Tensor]] = [{} for _ in slots]

    def create(self, param: int, weights: Column, saved: dict[str, Any]) -> None:
        """Gives a parameter its state: what `saved` holds under the slot's key, which is taken out, or else new."""
        for slot in self.slots[param]:
            value = saved.pop(slot.key, None)
            if value is not None:
                value = _as_tensor(value, slot.dtype)
            if not slot.width:
                self._create_small(param, slot, value)
            elif value is not None or slot.name == MASTER or slot.fill or self._written[param]:
                for span in self._pieces(param):
                    self.store.values(slot.name, self._link).write(span, _first_value(slot, span, value, weights))
                    mapped.forget_pages()
                    progress.advance(span.length * slot.width * dtypes.itemsize(slot.dtype), progress.LOADING_STATE)
        self.exists[param] = self._written[param] = True

    def small(self, param: int, slot: Slot) -> Tensor:
        if slot.name in self.powers:
            return tensors.from_array(self.powers[slot.name][param : param + 1])
        return self._small[param][slot.name]

    def is_loose(self, slot: Slot) -> bool:
        """Whether the slot is a tensor of its own, to which the operator may give other memory."""
        return not slot.width and slot.name not in self.powers

    def replace_loose(self, param: int, slot: Slot, tensor: Tensor) -> None:
        self._small[param][slot.name] = tensor

    def view(self, param: int, slot: Slot) -> Tensor:
        """A slot that is not sharded, in its stock shape, with no copy."""
        if not slot.width:
            return self.small(param, slot)
        return shaped(self.store.columns[slot.name].view(self.layout.places[param]), slot.own_shape)

    def _pieces(self, param: int) -> Iterator[Span]:
        for segment in self.layout.segments[param]:
            yield from segment.cut(self.layout.capacity)

    def _create_small(self, param: int, slot: Slot, value: Tensor | None) -> None:
        if slot.name in self.powers:
            self.powers[slot.name][param] = slot.fill if value is None else tensors.number(value)
            return
        with devices.using("cpu" if slot.on_cpu else paddle.get_device()):
            self._small[param][slot.name] = paddle.full(slot.shape, slot.fill, slot.dtype)
        if value is not None:
            self._link.copy(self._small[param][slot.name], value)


def _as_tensor(value: Any, dtype: str) -> Tensor:
    if isinstance(value, np.ndarray):
        value = tensors.from_array(np.ascontiguousarray(value))
    return value.contiguous() if tensors.dtype_name(value.dtype) == dtype else value.astype(dtype)


def _first_value(slot: Slot, span: Span, saved: Tensor | None, weights: Column) -> Tensor:
    if saved is not None:
        return tensors.view(saved, span.offset * slot.width, span.length * slot.width)
    if slot.name == MASTER:
        values = weights.view(span)
        return tensors.converted(values, "float32") if weights.on_host else values.astype("float32")
    return filled(slot, span.length * slot.width)


def filled(slot: Slot, length: int) -> Tensor:
    """New state, in host memory."""
    values = np.full(length, slot.fill, dtypes.numeric(slot.dtype))
    return tensors.from_array(values.view(dtypes.stored(slot.dtype)))
