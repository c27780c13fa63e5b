"""A tensor's values on the host, in RAM or in a file. They belong to its model, and outlast any training."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import host_limits, mapped
from trainer_plugins.foundation.log import size_text
from trainer_plugins.hooks import absence
from trainer_plugins.memory import host_memory, scratch
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link, Transfer
from trainer_plugins.planning.layout import ALIGNMENT

RowSink = Callable[[np.ndarray, Tensor], None]  # takes the numbers of some rows, and those rows' gradient


class HostCopy:
    """Its *home* is a part of a flat host buffer, which it may share with its group.

    Other code may change the tensor's type or shape, as `amp.decorate` does. It then gets a buffer of its own.
    """

    def __init__(self, tensor: Tensor, link: Link) -> None:
        self.tensor, self.link = tensor, link
        self.update: Future[None] | None = None  # of the home, if one is under way
        self.upload: Transfer | None = None  # the latest, which may still be reading the home
        self.was_edited = False
        self.row_sink: RowSink | None = None  # while a step keeps its gradient on the host
        # See Note [A weight that is half of its master].
        self.around_edit: Callable[[], AbstractContextManager[None]] = nullcontext
        self.on_move: Callable[[], None] = lambda: None  # called when the home has changed
        self._new_home()
        if tensors.has_memory(tensor):
            link.copy(self.unawaited_home, tensors.contiguous(tensor))
        else:
            absence.set_blank(tensor, blank=True)

    @property
    def home(self) -> Tensor:
        """The values, flat, once any update of them has ended."""
        if self.update:
            self.await_update()
        return self.unawaited_home

    def await_update(self) -> None:
        if update := self.update:
            with self.link.meter.waiting():
                update.result()
            self.update = None

    def store(self) -> None:
        """Takes the values that the tensor has on the device."""
        if tensors.has_memory(self.tensor):
            self._await_upload()
            if (self.tensor.shape, self.tensor.dtype) != (self.shape, self.home.dtype):
                self._new_home()
            with self.around_edit():
                self.link.copy(self.home, tensors.contiguous(self.tensor))
            absence.set_blank(self.tensor, blank=False)

    def move(self, buffer: Tensor, start: int, *, is_on_disk: bool) -> None:
        self._await_upload()
        home = tensors.view(buffer, start, self.length)
        self.link.copy(home, self.home)
        self.buffer, self.start, self.unawaited_home, self.is_on_disk = buffer, start, home, is_on_disk
        self.on_move()
        self.forget_pages()

    def forget_pages(self) -> None:
        if self.is_on_disk:
            mapped.forget(self.unawaited_home.data_ptr(), self.size)

    def _new_home(self) -> None:
        tensor = self.tensor
        if (size := tensors.size(tensor)) > (available := host_limits.memory().available):
            raise MemoryError(
                f"{tensor.name} needs {size_text(size)} of host memory, and {size_text(available)} is available. "
                "The weights have to fit in RAM while they load: load them in half precision, or use a larger host."
            )
        self.shape, self.length, self.size, self.is_on_disk = tensor.shape, tensors.count(tensor), size, False
        (self.buffer,) = host_memory.zeros([self.length], tensors.dtype_name(tensor.dtype), Copied.EACH_PASS)
        self.start, self.unawaited_home = 0, self.buffer
        self.on_move()

    def _await_upload(self) -> None:
        if self.upload:
            self.upload.wait()


def follows(earlier: HostCopy, later: HostCopy) -> bool:
    """Whether one copy can move both homes."""
    return later.buffer is earlier.buffer and later.start == earlier.start + _padded(earlier.length)


def join(copies: Sequence[HostCopy]) -> None:
    """Moves homes of one type into one buffer, in this order. Those on the disk stay, and take a copy each."""
    if not all(map(follows, copies, copies[1:])) and not any(copy.is_on_disk for copy in copies):
        _move_together(copies, partial(host_memory.zeros, copied=Copied.EACH_PASS), is_on_disk=False)


def move_to_disk(copies: Sequence[HostCopy], directory: str) -> None:
    """Moves homes of one type to a scratch file. Neighbours stay neighbours."""
    if moving := [copy for copy in copies if not copy.is_on_disk]:
        _move_together(moving, partial(scratch.buffers, directory), is_on_disk=True)


def _move_together(
    copies: Sequence[HostCopy], allocate: Callable[[list[int], str], list[Tensor]], *, is_on_disk: bool
) -> None:
    *starts, length = accumulate((_padded(copy.length) for copy in copies), initial=0)
    (buffer,) = allocate([length], tensors.dtype_name(copies[0].buffer.dtype))
    for copy, start in zip(copies, starts, strict=True):
        copy.move(buffer, start, is_on_disk=is_on_disk)


def _padded(length: int) -> int:
    return length + -length % ALIGNMENT
