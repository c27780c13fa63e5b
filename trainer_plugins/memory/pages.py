"""Buffers on the device that wait on the host while their room is needed. See Note [Giving way]."""

import sys
from collections.abc import Iterator, Sequence
from itertools import count
from operator import attrgetter
from weakref import WeakKeyDictionary

from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes, mapped
from trainer_plugins.memory import host_memory, room, scratch
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.pressure import Cost, Giver, Pressure, lock

_OWN_REFERENCES = 2  # to a buffer: its page's, and the count's
_clock = count()


class Page:
    """Zeros at first. They take no memory on either side."""

    def __init__(self, pager: "Pager", length: int, dtype: str, cost: Cost) -> None:
        self.length, self.dtype, self.size = length, dtype, length * dtypes.itemsize(dtype)
        self.cost, self.is_zero, self.last_use = cost, True, 0
        self._pager = pager
        self._buffer: Tensor | None = None
        self._on_host: Tensor | None = None  # it is used again, since pinning is slow

    @property
    def is_on_device(self) -> bool:
        return self._buffer is not None

    def get(self) -> Tensor:
        """It stays on the device for as long as the caller keeps the tensor, or a view of it."""
        with lock:
            buffer = self.come()
            self.is_zero, self.last_use = False, next(_clock)
            return buffer

    def come(self) -> Tensor:
        with lock:
            if self._buffer is None:
                link = self._pager.link
                self._pager.pressure.expect_more()
                if self.is_zero or self._on_host is None:
                    buffer = link.zeros(self.length, self.dtype)
                else:
                    link.copy(buffer := tensors.empty(self.length, self._on_host.dtype), self._on_host)
                    link.meter.to_device_bytes += self.size
                    mapped.forget_pages()
                self._buffer = buffer
            return self._buffer

    def leave(self) -> None:
        """Unless it is in use, or the host has no room for it."""
        with lock:
            if self._buffer is None or sys.getrefcount(self._buffer) > _OWN_REFERENCES:
                return
            if references.owners_of_memory(self._buffer) > 1:
                return
            if not self.is_zero:
                self._on_host = self._pager.host_buffer(self) if self._on_host is None else self._on_host
                if self._on_host is None:
                    return
                self._pager.link.copy(self._on_host, self._buffer)
                self._pager.link.meter.to_host_bytes += self.size
                mapped.forget_pages()
            self._buffer = None

    def forget(self) -> None:
        self._buffer = self._on_host = None
        self._pager.forget(self)

    def zero(self) -> None:
        with lock:
            if not self.is_zero and (buffer := self._buffer) is not None:
                buffer.zero_()
            self.is_zero = True


class Pager(Giver):
    """The pages of one job. The latest used leave first: a step goes over them in a cycle, so a fixed share stays."""

    def __init__(self, pressure: Pressure, link: Link, directory: str | None, *, has_ram: bool) -> None:
        """Pages wait in the `directory` unless the job `has_ram` for all that it could offload."""
        self.pressure, self.link, self._directory, self._has_ram = pressure, link, directory, has_ram
        self._pages: WeakKeyDictionary[Page, None] = WeakKeyDictionary()
        pressure.add(self)

    def page(self, length: int, dtype: str, cost: Cost) -> Page:
        self._pages[page := Page(self, length, dtype, cost)] = None
        return page

    def forget(self, page: Page) -> None:
        self._pages.pop(page, None)

    def give_way(self, cost: Cost) -> Iterator[None]:
        due = [page for page in list(self._pages) if (Cost.ZEROS if page.is_zero else page.cost) is cost]
        for page in sorted(filter(attrgetter("is_on_device"), due), key=attrgetter("last_use"), reverse=True):
            page.leave()
            yield

    def spare_bytes(self) -> int:
        return sum(page.size for page in list(self._pages) if page.is_on_device)

    def planned_bytes(self) -> int:
        """What the pages take when all are on the device."""
        return sum(page.size for page in list(self._pages))

    def refill(self, reserve: int) -> None:
        """Brings back as many as leave `reserve` bytes free. In a pass they would settle between its activations."""
        if away := [page for page in list(self._pages) if not page.is_on_device]:
            left = self.pressure.room() - reserve
            if left >= min(page.size for page in away):
                devices.free_cache()
            for page in sorted(away, key=attrgetter("cost"), reverse=True):
                if (left := left - page.size) < 0 or not room.make(page.size):
                    break
                page.come()

    def host_buffer(self, page: Page) -> Tensor | None:
        if page.size <= room.on_host() and (self._has_ram or not self._directory):
            return host_memory.zeros([page.length], page.dtype, Copied.EACH_STEP)[0]
        return scratch.buffers(self._directory, [page.length], page.dtype)[0] if self._directory else None


class _Buffers(Sequence[Tensor]):
    def __init__(self, pages: list[Page | None]) -> None:
        self._pages = pages

    def __len__(self) -> int:
        return len(self._pages)

    def __getitem__(self, block: int) -> Tensor:  # type: ignore[override]
        page = self._pages[block]
        return page and page.get()


class PagedBlocks(Blocks):
    """To its users it is on the device. They take one view at a time, so that the other blocks can give way."""

    is_paged, on_host = True, False

    def __init__(
        self, pager: Pager, lengths: Sequence[int], dtype: str, cost: Cost, *, whole: bool = False, width: int = 1
    ) -> None:
        self.pages: list[Page | None] = [pager.page(length, dtype, cost) for length in lengths]
        self.buffers, self.dtype, self.whole, self.width = _Buffers(self.pages), dtype, whole, width  # type: ignore[assignment]

    def free(self, block: int | None = None) -> None:
        for index in range(len(self.pages)) if block is None else [block]:
            self.pages[index] = None

    def zero(self) -> None:
        for page in filter(None, self.pages):
            page.zero()
