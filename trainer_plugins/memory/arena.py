"""Host memory for many short-lived copies of any size, such as a pass's activations.

Pinning memory is slow, so what has been taken is used again. All chunks have one size, and a request that does not fit
the open chunk goes on in the next. So the chunks of short batches serve long ones too, and the arena never holds more
than the longest batch needs, rounded up to a chunk.
"""

import weakref

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.host_memory import Copied

_SMALLEST_CHUNK, _LARGEST_CHUNK, _ALIGNMENT = 4 << 20, 32 << 20, 64


class Lease:
    """A chunk is free again when nothing refers to its lease."""

    def __init__(self, chunk: Tensor) -> None:
        self.chunk, self.used = chunk, 0


Pieces = list[tuple[Tensor, Lease]]


class Arena:
    def __init__(self, copy_bytes: int) -> None:
        """`copy_bytes` is the most that one copy moves. Chunks of that size add few copies of their own."""
        self._chunk = min(max(copy_bytes - copy_bytes % _ALIGNMENT, _SMALLEST_CHUNK), _LARGEST_CHUNK)
        self._free: list[Tensor] = []
        self._open: weakref.ref[Lease] | None = None

    def take(self, size: int) -> Pieces:
        """`size` bytes in all, which are the caller's while it keeps the leases. Each piece but the last is aligned."""
        pieces = []
        while size:
            lease = self._open() if self._open else None
            if lease is None or lease.used == self._chunk:
                lease = self._next_lease()
            length = min(size, self._chunk - lease.used)
            pieces.append((tensors.view(lease.chunk, lease.used, length), lease))
            lease.used, size = lease.used + length + -length % _ALIGNMENT, size - length
        return pieces

    def _next_lease(self) -> Lease:
        lease = Lease(
            self._free.pop() if self._free else host_memory.zeros([self._chunk], "uint8", Copied.EACH_PASS)[0]
        )
        weakref.finalize(lease, self._free.append, lease.chunk)
        self._open = weakref.ref(lease)
        return lease
