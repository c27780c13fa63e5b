"""Pinned host memory through which uploads from other memory pass.

CUDA cannot copy from pageable memory in the background: the call blocks until the stream has come to it, so the host
stops launching kernels, and the copy runs at a fraction of the link's speed. Weights in a file are such memory, and so
is what the limit on pinning has left out.

The host copies each piece into a chunk, behind the last, and the stream copies it on from there. When a chunk is full
it gets a mark in that stream, and nothing is written to it again until the stream has passed the mark. With chunks of
32 MiB the host can thus be 256 MiB ahead of the link before it has to wait.
"""

import ctypes
from collections import deque
from collections.abc import Iterator

from trainer_plugins.compat.paddle import streams
from trainer_plugins.compat.paddle.streams import Event, Mark, Stream
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.meter import Meter

MOST_CHUNKS = 8
_LARGEST_CHUNK, _ALIGNMENT = 32 << 20, 64


class Relay:
    def __init__(self, limit: int, stream: Stream, events: list[Event], meter: Meter) -> None:
        self._size, self._stream, self._events, self._meter = min(limit, _LARGEST_CHUNK), stream, events, meter
        self._full: deque[tuple[Tensor, Mark]] = deque()  # the oldest first
        self._chunk, self._used = self._new_chunk(), 0

    @property
    def is_pinned(self) -> bool:
        return not host_memory.is_pageable(self._chunk)

    def upload(self, target: Tensor, source: Tensor, size: int) -> None:
        """Starts the copy. The source is free again when this returns."""
        for done, length in self._pieces(size):
            ctypes.memmove(self._chunk.data_ptr() + self._used, Tensor.data_ptr(source) + done, length)
            start, self._used = self._used, self._used + length + -length % _ALIGNMENT
            streams.copy(target, self._chunk, length, length, self._stream, into=done, start=start)

    def _pieces(self, size: int) -> Iterator[tuple[int, int]]:
        """Each one's offset and length, once the current chunk has room for it."""
        for done in range(0, size, self._size):
            length = min(self._size, size - done)
            if self._used + length > self._size:
                self._turn()
            yield done, length

    def _turn(self) -> None:
        full = self._chunk, Mark(self._stream, self._events)
        if self._full and (len(self._full) + 1 >= MOST_CHUNKS or self._full[0][1].event.query()):
            with self._meter.waiting():
                streams.wait_for(self._full[0][1].event)
            self._chunk = self._full.popleft()[0]
        else:
            self._chunk = self._new_chunk()
        self._full.append(full)
        self._used = 0

    def _new_chunk(self) -> Tensor:
        return host_memory.zeros([self._size], "uint8", Copied.EACH_BUCKET)[0]
