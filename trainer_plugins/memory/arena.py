"""Host memory for many short-lived copies of any size. Its chunks are used again, so they are pinned only once."""

import weakref
from collections import defaultdict

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.host_memory import Copied

_SMALLEST_CHUNK, _ALIGNMENT = 4 << 20, 64


class Lease:
    """A chunk is free again when nothing refers to its lease."""

    def __init__(self, chunk: Tensor) -> None:
        self.chunk, self.used = chunk, 0


class Arena:
    def __init__(self) -> None:
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size
        self._open: Lease | None = None

    def take(self, size: int) -> tuple[Tensor, Lease]:
        """Bytes, which are the caller's while it keeps the lease."""
        if self._open is None or self._open.used + size > len(self._open.chunk):
            length = max(_SMALLEST_CHUNK, 1 << (size - 1).bit_length())
            free = self._free[length]
            self._open = Lease(free.pop() if free else host_memory.zeros([length], "uint8", Copied.EACH_PASS)[0])
            weakref.finalize(self._open, free.append, self._open.chunk)
        start, self._open.used = self._open.used, self._open.used + size + -size % _ALIGNMENT
        return tensors.view(self._open.chunk, start, size), self._open
