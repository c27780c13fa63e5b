"""Progress bars for work that turns out to take long. They count bytes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

DELAY_SECONDS = 3.0
BUILDING, LOADING, PINNING, SAVING = "Building the model", "Loading weights", "Pinning host memory", "Saving"
QUANTISING, RESUMING, LOADING_STATE = "Quantising weights", "Loading the checkpoint", "Loading the optimizer's state"

_is_disabled = False


class _Bar:
    """It has no `tqdm` until it shows, since the first of those starts a thread, and most work is short."""

    def __init__(self, title: str, total: int | None) -> None:
        self.title, self.total = title, total
        self._done, self._start = 0, perf_counter()
        self._shown: tqdm | None = None

    def advance(self, size: int) -> None:
        self._done += size
        if self._shown is not None:
            self._shown.update(size)
        elif perf_counter() - self._start >= DELAY_SECONDS:
            from tqdm import tqdm

            self._shown = tqdm(
                desc=self.title, total=self.total, initial=self._done, unit="B", unit_scale=True, unit_divisor=1024
            )

    def expect(self, size: int) -> None:
        self.total = (self.total or 0) + size
        if self._shown is not None:
            self._shown.total = self.total

    def close(self) -> None:
        if self._shown is not None:
            self._shown.close()


_open: ContextVar[_Bar | None] = ContextVar("progress", default=None)


def follow(args: object) -> None:
    """The trainer's arguments say whether there are bars."""
    global _is_disabled
    _is_disabled = bool(getattr(args, "disable_tqdm", False))


@contextmanager
def bar(title: str, total: int | None = None) -> Iterator[None]:
    """Only a machine's first rank has one, and only the outermost shows. One of the same title adds to its total."""
    outer = _open.get()
    if outer and outer.title == title and total:
        outer.expect(total)
    if outer or _is_disabled or os.environ.get("PADDLE_RANK_IN_NODE", "0") != "0":
        yield
        return
    token = _open.set(own := _Bar(title, total))
    try:
        yield
    finally:
        _open.reset(token)
        own.close()


def advance(size: int, *titles: str) -> None:
    """So many more bytes are done, which counts if the open bar has one of these titles."""
    if (current := _open.get()) and current.title in titles:
        current.advance(size)
