"""One expert of a stacked parameter as the source of a group. Its values are a part of the stack's."""

from collections.abc import Hashable

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes
from trainer_plugins.groups import parcels
from trainer_plugins.groups.group import Group, Loaded, Pending, Run, Source
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.groups.parcels import Parcel
from trainer_plugins.memory.reader import Placed
from trainer_plugins.planning.rounding import BLOCK


class _Upload(Pending[Loaded]):
    def __init__(self, buffer: Pending[Tensor], run: Run) -> None:
        self._buffer, self._run = buffer, run

    def wait(self) -> Loaded:
        return [(self._buffer.wait(), self._run)]

    def cancel(self) -> None:
        self._buffer.cancel()


class ExpertSource(Source):
    """Only passes load it. Its tensor is one of its own, with the shape of `stack[number : number + 1]`."""

    def __init__(self, stack: HostCopy, whole: Group, number: int) -> None:
        self._stack, self._whole, self._number = stack, whole, number
        self._length, self.size = stack.length // stack.shape[0], stack.size // stack.shape[0]
        self._start = number * self._length
        tensor = tensors.opened(tensors.from_array(np.empty(0, dtypes.stored(stack.dtype))))
        tensor.name, tensor.stop_gradient = f"{stack.tensor.name}[{number}]", True
        self.tensors = [tensor]
        self.passes_for_a_copy = False  # whether code has got it where Paddle gives a copy, since the latest load
        self._reading: Parcel | None = None
        self._edition = stack.edition  # of that, or of the latest load

    def is_outdated(self) -> bool:
        """Whether the stack has changed since the latest load."""
        return self._edition != self._stack.edition

    def load(self, *, for_pass: bool) -> Pending[Loaded]:
        stack = self._stack
        if stack.codes and not stack.tensor.stop_gradient:  # a weight that has been unfrozen is exact again
            stack.use_codes(None)
        for file in stack.filed.files if stack.filed else ():
            file.check()
        parcel, self._reading = self._parcel(), None
        self.has_codes, self.passes_for_a_copy = stack.codes is not None, False
        skipped = self._start % BLOCK * self.has_codes
        return _Upload(parcel.send(stack.link), Run(0, [skipped], [skipped + self._length], [[1, *stack.shape[1:]]]))

    def edition(self) -> Hashable:
        return (self._stack.edition,)

    def read_ahead(self) -> None:
        self._reading = self._parcel()
        self._reading.read_ahead(self._stack.link)

    def forget_reading(self) -> None:
        reading, self._reading = self._reading, None
        if reading:
            reading.forget()

    def is_rounded(self, index: int) -> bool:
        return self.has_codes

    def is_ready(self) -> bool:
        update = self._stack.update
        return (update is None or update.done()) and (self._reading is None or self._reading.is_ready())

    def store(self, index: int) -> None:
        stack = self._stack
        if self.passes_for_a_copy:
            raise RuntimeError(
                f"A pass has written to {self.tensors[0].name}, which it took with a tensor of one element as the "
                "index. With --offload_parameters that is no copy of the weight: clone it first."
            )
        self._whole.cancel()
        stack.link.drain()  # an upload may be reading the home
        with stack.around_edit():
            stack.link.copy(tensors.view(stack.home, self._start, self._length), tensors.contiguous(self.tensors[0]))
        stack.was_edited = True

    def refresh(self) -> None:
        if not (self._stack.filed or self.has_codes):  # no step changes those
            self._stack.link.copy(tensors.flat(self.tensors[0]), self.read(0, 0, self._length))

    def read(self, index: int, start: int, length: int) -> Tensor:
        return self._stack.elements(self._start + start, length)

    def unchanged_bytes(self, index: int) -> np.ndarray:
        # A copy, since the whole stack may be written while the expert is on the device.
        return tensors.as_array(self.read(0, 0, self._length)).view(np.uint8).copy()

    def present_bytes(self, index: int) -> np.ndarray:
        return self._stack.link.host_bytes(self.tensors[0])

    def after_eviction(self) -> None:
        self._stack.forget_pages()

    def _parcel(self) -> Parcel:
        stack = self._stack
        if self._reading and not self.is_outdated():
            return self._reading
        self.forget_reading()
        self._edition = stack.edition
        if stack.codes:  # an expert may begin in the middle of a block
            skipped = self._start % BLOCK
            part = stack.codes.whole.part(stack.codes.start + self._start - skipped, skipped + self._length)
            return parcels.Coded(part, stack)
        if not stack.filed:
            return parcels.InHome(stack, self._start, self._length)
        own = stack.filed.box([slice(self._number, self._number + 1), *(slice(0, side) for side in stack.shape[1:])])
        if own.extent:
            return parcels.InFiles([Placed(own.extent, 0)], self._length, stack.dtype, stack)
        return parcels.Computed(own)
