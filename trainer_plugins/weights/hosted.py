"""A tensor whose values live on the host, in RAM or in a file. It belongs to its model, and outlasts any training."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import paddle

from trainer_plugins import host, mapped
from trainer_plugins.compat import absence, references, tensors
from trainer_plugins.compat.interception import Effect
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.log import size_text
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.edits import Edits
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link, Transfer
from trainer_plugins.weights.fetched import Fetched

RowSink = Callable[[np.ndarray, Tensor], None]  # takes the numbers of some rows, and those rows' gradient


class Hosted(Fetched):
    """Other code may change its type and shape, as `amp.decorate` does."""

    def __init__(self, tensor: Tensor, link: Link) -> None:
        self.params, self.link, self.is_present = [tensor], link, False
        self.update: Future[None] | None = None  # of the home, if one is under way
        self.was_edited = False
        self.row_sink: RowSink | None = None  # while a step keeps its gradient on the host
        # See Note [A weight that is half of its master].
        self.around_edit: Callable[[], AbstractContextManager[None]] = nullcontext
        self._upload: Transfer | None = None
        self._buffer: Tensor | None = None
        self._edits: Edits | None = None
        self._new_home()
        if tensors.has_memory(tensor):
            link.copy(self._home, tensors.contiguous(tensor))
        else:
            absence.set_blank(tensor, blank=True)

    @property
    def home(self) -> Tensor:
        """The values, flat, once any update of them has ended."""
        if self.update:
            with self.link.meter.waiting():
                self.update.result()
            self.update = None
        return self._home

    def move_to_file(self, home: Tensor) -> None:
        self._wait_for_upload()
        self.link.copy(home, self.home)
        self._home, self.is_on_disk = home, True
        self.forget_pages()

    def forget_pages(self) -> None:
        if self.is_on_disk:
            mapped.forget(self._home.data_ptr(), self.size)

    def start(self) -> None:
        self.keep_changes()
        home = self.home
        self._buffer = paddle.empty(self._shape, home.dtype)
        self._upload = self.link.upload([(self._buffer, home)], self.link.mark())

    def wait(self) -> None:
        assert self._upload
        self._upload.precede_compute()
        if not absence.is_absent(tensor := self.params[0]):  # it has got other memory since
            self.start()
            return self.wait()
        tensors.share(tensor, self._buffer)
        self.is_present, self._buffer, self._edits = True, None, Edits(tensor, self.link)

    def cancel(self) -> None:
        self._wait_for_upload()
        self._buffer = None

    def drop(self) -> None:
        self.keep_changes()
        self.is_present, self._edits = False, None
        absence.make_absent(self.params[0])
        self.forget_pages()

    def is_viewed(self) -> bool:
        return references.owners_of_memory(self.params[0]) > 1

    def expect(self, param: Tensor, effect: Effect) -> None:
        assert self._edits
        self._edits.expect(effect)
        if effect is Effect.WRITES:
            absence.set_blank(param, blank=False)

    def after_write(self, param: Tensor) -> None:
        return

    def read(self, param: Tensor, start: int, length: int) -> Tensor:
        return tensors.view(self.home, start, length)

    def keep_changes(self) -> None:
        if self._edits and self._edits.found():
            self._store()
            self.was_edited, self._edits = True, self._edits.renewed()
        elif not self._edits and not absence.is_absent(self.params[0]):
            self._store()
            self.was_edited = True
            absence.make_absent(self.params[0])

    def refresh(self) -> None:
        assert self._edits
        self.link.copy(tensors.flat(self.params[0]), self.home)
        self._edits = self._edits.renewed()

    def bring(self) -> None:
        if not self.is_present:
            self.start()
            self.wait()

    @contextmanager
    def whole(self) -> Iterator[None]:
        """For an update of the step's."""
        stays = self.is_present
        self.bring()
        try:
            yield
        finally:
            self._store()
            self._edits = Edits(self.params[0], self.link)
            if not stays:
                self.drop()

    def _store(self) -> None:
        tensor = self.params[0]
        if tensors.has_memory(tensor):
            self._wait_for_upload()
            if (tensor.shape, tensor.dtype) != (self._shape, self.home.dtype):
                self._new_home()
            with self.around_edit():
                self.link.copy(self._home, tensors.contiguous(tensor))
            absence.set_blank(tensor, blank=False)

    def _new_home(self) -> None:
        tensor = self.params[0]
        self._shape, self.size, self.is_on_disk = tensor.shape, tensors.size(tensor), False
        if self.size > (available := host.memory().available):
            raise MemoryError(
                f"{tensor.name} needs {size_text(self.size)} of host memory, and {size_text(available)} is available. "
                "The weights have to fit in RAM while they load: load them in half precision, or use a larger host."
            )
        (self._home,) = host_memory.zeros([tensors.count(tensor)], tensors.dtype_name(tensor.dtype), Copied.EACH_PASS)

    def _wait_for_upload(self) -> None:
        if self._upload:
            self._upload.wait()
