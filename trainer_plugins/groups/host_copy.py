"""A tensor's values on the host, in RAM or in a file. They belong to its model, and outlast any training."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes, host_limits, mapped, progress
from trainer_plugins.foundation.log import size_text
from trainer_plugins.hooks import absence
from trainer_plugins.memory import filed, host_memory, scratch
from trainer_plugins.memory.filed import Filed
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link, Transfer
from trainer_plugins.memory.rounded import Form, Rounded
from trainer_plugins.planning.layout import ALIGNMENT

RowSink = Callable[[np.ndarray, Tensor], None]  # takes the numbers of some rows, and those rows' gradient
_NO_BUFFER = tensors.host_scalar()


class Housing(NamedTuple):
    """Where the values should be. `groups/housing.py` puts them there."""

    directory: str | None = None
    is_updated: bool = False  # by the step, which needs a home to work on
    rounding: Form | None = None
    is_announced: bool = False  # whether flags are about to decide
    is_decided: bool = True  # until then, values that are filed stay so


UNDECIDED = Housing(is_decided=False)


class Codes(NamedTuple):
    whole: Rounded
    start: int  # the element of that at which a tensor begins


class HostCopy:
    """The values are either *filed*, or in a *home*: a part of a flat host buffer, which it may share with its group.

    Other code may change the tensor's type or shape, as `amp.decorate` does. It then gets a buffer of its own.
    Beside the values it may have `codes`: see Note [Originals and rounded weights].
    """

    def __init__(self, tensor: Tensor, link: Link, *, discards: bool = False) -> None:
        """While it `discards`, it keeps no values: see Note [Initial values]."""
        self.tensor, self.link, self.discards = tensor, link, discards
        self.filed: Filed | None = None
        self.codes: Codes | None = None
        self.housing = UNDECIDED
        self.shares_home = False  # with tensors that have equal values, so that it may not be written
        self.position = 0  # among its group's tensors
        self.is_cached = True  # whether what is read from a file for it may stay in the system's cache
        self.update: Future[None] | None = None  # of the home, if one is under way
        self.upload: Transfer | None = None  # the latest, which may still be reading the home
        self.was_edited = False
        self.edition = 0  # it rises when the values or the codes are replaced, other than by a step
        self.row_sink: RowSink | None = None  # while a step keeps its gradient on the host
        # See Note [A weight that is half of its master].
        self.around_edit: Callable[[], AbstractContextManager[None]] = nullcontext
        self.on_move: Callable[[], None] = lambda: None  # called when the values or the codes have moved
        self._note_form()
        if discards:
            self.file(filed.void(self.shape, self.dtype))
        else:
            self._new_home()
        if not tensors.has_memory(tensor):
            absence.set_blank(tensor, blank=True)
        elif not discards:
            link.copy(self.unawaited_home, tensors.contiguous(tensor))

    @property
    def home(self) -> Tensor:
        """The values, flat, once any update of them has ended. If they were filed, they are in RAM from now on."""
        if self.update:
            self.await_update()
        if self.filed:
            self.move(self._buffer_of_its_own(), 0, is_on_disk=False)
        return self.unawaited_home

    def await_update(self) -> None:
        if update := self.update:
            with self.link.meter.waiting():
                update.result()
            self.update = None

    def values(self) -> np.ndarray:
        """Flat, and only to be read. Like the next two, it leaves them where they are."""
        return self.filed.values().reshape(-1) if self.filed else tensors.as_array(self.home)

    def elements(self, start: int, length: int) -> Tensor:
        if self.filed:
            return tensors.of_numbers(self.filed.elements(start, length))
        return tensors.view(self.home, start, length)

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        found = self.filed.rows(numbers) if self.filed else self.values().reshape(self.shape)[numbers]
        self.forget_pages()
        return found

    def store(self) -> bool:
        """Takes the values that the tensor has on the device. False says that they were those that it had filed."""
        if not tensors.has_memory(self.tensor):
            return False
        self._await_upload()
        absence.set_blank(self.tensor, blank=False)
        self.edition += 1
        progress.advance(self.size, progress.RESUMING)
        if self.discards:
            self._note_form()
            self.file(filed.void(self.shape, self.dtype))
        elif not (self.filed and self._keep_filed(self.filed)):
            is_own = not (self.filed or self.shares_home)
            if not is_own or (self.tensor.shape, self.tensor.dtype) != (self.shape, self.home.dtype):
                self._note_form()
                self._new_home()
            with self.around_edit():
                self.link.copy(self.home, tensors.contiguous(self.tensor))
            return True
        return False

    def file(self, values: Filed) -> None:
        """It has these values from now on, which are of its shape and type."""
        self._await_upload()
        self.await_update()
        self.buffer, self.start, self.unawaited_home, self.is_on_disk = _NO_BUFFER, 0, _NO_BUFFER, False
        self.filed, self.edition = values, self.edition + 1
        self.on_move()

    def move(self, buffer: Tensor, start: int, *, is_on_disk: bool) -> None:
        self._await_upload()
        home = tensors.view(buffer, start, self.length)
        if self.filed and self.filed.extent:
            self.filed.extent.read_into(tensors.as_array(home).view(np.uint8))
            self.filed.extent.file.check()
        else:
            self.link.copy(home, tensors.of_numbers(self.values()))
        self.buffer, self.start, self.unawaited_home, self.is_on_disk = buffer, start, home, is_on_disk
        self.filed, self.shares_home = None, False
        self.on_move()
        self.forget_pages()

    def share(self, buffer: Tensor) -> None:
        """Of a buffer that equals its own."""
        self._await_upload()
        self.buffer, self.unawaited_home, self.shares_home = buffer, tensors.view(buffer, self.start, self.length), True
        self.on_move()

    def use_codes(self, codes: Codes | None) -> None:
        if self.codes:
            self.link.drain()  # an upload may be reading the old ones
        self.codes, self.edition = codes, self.edition + (codes is not self.codes)
        self.on_move()

    def forget_pages(self) -> None:
        if self.is_on_disk:
            mapped.forget(self.unawaited_home.data_ptr(), self.size)

    def _keep_filed(self, own: Filed) -> bool:
        """A change of type, or a broadcast of what every rank has loaded, takes no RAM for good."""
        dtype = tensors.dtype_name(self.tensor.dtype)
        if own.is_void or tuple(self.tensor.shape) != own.shape or dtype not in dtypes.FLOATS:
            return False
        expected = own.cast(dtype)
        if not np.array_equal(expected.values().reshape(-1).view(np.uint8), self.link.host_bytes(self.tensor)):
            return False
        if expected is not own:
            self._note_form()
            self.file(expected)
        return True

    def _note_form(self) -> None:
        tensor = self.tensor
        self.shape, self.dtype = tensor.shape, tensors.dtype_name(tensor.dtype)
        self.length, self.size = tensors.count(tensor), tensors.size(tensor)

    def _new_home(self) -> None:
        self.buffer = self.unawaited_home = self._buffer_of_its_own()
        self.start, self.is_on_disk, self.filed, self.shares_home = 0, False, None, False
        self.on_move()

    def _buffer_of_its_own(self) -> Tensor:
        if self.size > (available := host_limits.memory().available):
            raise MemoryError(
                f"{self.tensor.name} needs {size_text(self.size)} of host memory, and {size_text(available)} is "
                "available. Only weights that from_pretrained takes from safetensors files stay in their files while "
                "they load: use such files and --offload_dir, load in half precision, or use a larger host."
            )
        return host_memory.zeros([self.length], self.dtype, Copied.EACH_PASS)[0]

    def _await_upload(self) -> None:
        if self.upload:
            self.upload.wait()


def follows(earlier: HostCopy, later: HostCopy) -> bool:
    """Whether one copy can move both homes."""
    return later.buffer is earlier.buffer and later.start == earlier.start + padded(earlier.length)


def join(copies: Sequence[HostCopy]) -> None:
    """Moves values of one type into one buffer, in this order. Homes on the disk stay, and take a copy each."""
    are_apart = bool(copies[0].filed) or not all(map(follows, copies, copies[1:]))
    if are_apart and not any(copy.is_on_disk for copy in copies):
        _move_together(copies, partial(host_memory.zeros, copied=Copied.EACH_PASS), is_on_disk=False)


def move_to_disk(copies: Sequence[HostCopy], directory: str) -> None:
    """Gives values of one type homes in a mapped scratch file. Neighbours stay neighbours."""
    if moving := [copy for copy in copies if not copy.is_on_disk]:
        _move_together(moving, partial(scratch.buffers, directory), is_on_disk=True)


def starts_of(copies: Sequence[HostCopy]) -> list[int]:
    """Where each would begin in one buffer, and then the length of that."""
    return list(accumulate((padded(copy.length) for copy in copies), initial=0))


def padded(length: int) -> int:
    return length + -length % ALIGNMENT


def _move_together(
    copies: Sequence[HostCopy], allocate: Callable[[list[int], str], list[Tensor]], *, is_on_disk: bool
) -> None:
    *starts, length = starts_of(copies)
    (buffer,) = allocate([length], copies[0].dtype)
    for copy, start in zip(copies, starts, strict=True):
        copy.move(buffer, start, is_on_disk=is_on_disk)
