"""Reads weights from files into pinned memory, on threads of its own, ahead of the uploads that need them."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes
from trainer_plugins.foundation.pools import Pool
from trainer_plugins.memory.arena import Arena, Pieces
from trainer_plugins.memory.files import Extent
from trainer_plugins.memory.link import Link, Transfer
from trainer_plugins.planning.depths import UPLOADS_FROM_FILES

_PIECE_BYTES = 8 << 20  # small enough for both threads to work on one group
_THREADS = 2  # one copies from the system's cache while the other waits for the disk


class Placed(NamedTuple):
    extent: Extent
    start: int  # the byte of a buffer at which it goes


class Reading(NamedTuple):
    pieces: Pieces  # of the buffer, in order
    jobs: list[Future[None]]

    def is_done(self) -> bool:
        return all(job.done() for job in self.jobs)

    def cancel(self) -> None:
        """A job that has begun keeps its memory until it ends."""
        for job in self.jobs:
            job.cancel()


class Reader:
    def __init__(self, link: Link) -> None:
        self._meter, self._arena, self._pool = (
            link.meter,
            Arena(min(link.limit, _PIECE_BYTES)),
            Pool(_THREADS, "offload_dir"),
        )
        self._sent: deque[tuple[Transfer, Pieces]] = deque()

    def start(self, parts: Sequence[Placed], size: int, *, is_cached: bool) -> Reading:
        """Of a buffer of `size` bytes. Unless `is_cached`, what is read leaves the system's cache again."""
        pieces, jobs, first = self._arena.take(size), [], 0
        for piece, lease in pieces:
            memory = tensors.as_array(piece)
            jobs.append(self._pool.submit(_read, parts, memory, first, is_cached, lease))
            first += len(memory)
        self._meter.disk_bytes += size
        return Reading(pieces, jobs)

    def wait(self, reading: Reading) -> None:
        with self._meter.waiting():
            for job in reading.jobs:
                job.result()

    def upload(self, reading: Reading, buffer: Tensor, link: Link) -> Transfer:
        self.wait(reading)
        pairs, start, kind = [], 0, dtypes.stored(tensors.dtype_name(buffer.dtype))
        for piece, _ in reading.pieces:
            values = tensors.as_array(piece).view(kind)
            pairs.append((tensors.view(buffer, start, len(values)), tensors.from_array(values)))
            start += len(values)
        transfer = link.upload(pairs, link.mark())
        self._sent.append((transfer, reading.pieces))
        while len(self._sent) > UPLOADS_FROM_FILES or (self._sent and self._sent[0][0].has_ended()):
            self._sent[0][0].wait()
            self._sent.popleft()
        return transfer


def reader_of(link: Link) -> Reader:
    if "reader" not in vars(link):
        vars(link)["reader"] = Reader(link)
    return vars(link)["reader"]


def _read(parts: Sequence[Placed], memory: np.ndarray, first: int, is_cached: bool, lease: object) -> None:
    """Fills the piece of the buffer that begins at byte `first`."""
    for extent, start in parts:
        begin, end = max(start, first), min(start + extent.size, first + len(memory))
        if begin < end:
            part = extent.part(begin - start, end - begin)
            part.read_into(memory[begin - first : end - first])
            if not is_cached:
                part.leave_the_cache()
    for file in {part.extent.file for part in parts}:
        file.check()
