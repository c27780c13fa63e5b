"""State in a scratch file, which passes through a few windows of RAM: read ahead and written behind."""

import errno
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate

import numpy as np

from trainer_plugins import dtypes, mapped
from trainer_plugins.buckets import Bucket, Layout
from trainer_plugins.compat import tensors
from trainer_plugins.compat.slots import Slot
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.storage import scratch
from trainer_plugins.storage.columns import Blocks, Column, Window
from trainer_plugins.storage.link import Link
from trainer_plugins.storage.stores import Store

WINDOWS = 4  # the device update keeps three buckets open while a fourth is written
Buffers = dict[str, Tensor]  # one window: a buffer for each slot


class DiskStore(Store):
    """Steps read and write the file. `columns` map it, for checkpoints and for whoever asks for the state."""

    resident = False

    def __init__(self, layout: Layout, slots: Sequence[Slot], link: Link, directory: str) -> None:
        self._slots, self._link, self._directory = slots, link, directory
        self._starts = [0, *accumulate(block.size // layout.ranks for block in layout.blocks)]
        sizes = [self._starts[-1] * _bytes(slot) for slot in slots]
        self._origins = [0, *accumulate(size + -size % 4096 for size in sizes)]
        self._file = scratch.create(directory, self._origins[-1])
        weakref.finalize(self, self._file.close)
        data = mapped.map_file(self._file, writable=True)
        self.columns = {}
        for slot, origin, size in zip(slots, self._origins, sizes, strict=False):
            values = data[origin : origin + size].view(dtypes.stored(slot.dtype))
            blocks = np.split(values, [start * slot.width for start in self._starts[1:-1]])
            self.columns[slot.name] = Blocks([tensors.from_array(block) for block in blocks], width=slot.width)
        self._windows = [
            {slot.name: link.host_zeros(layout.largest_share * slot.width, slot.dtype) for slot in slots}
            for _ in range(min(WINDOWS, len(layout.buckets)))
        ]

    def spare(self, length: int, dtype: str) -> Tensor:
        with scratch.create(self._directory, length * dtypes.itemsize(dtype)) as file:
            return tensors.from_array(mapped.map_file(file, writable=True).view(dtypes.stored(dtype)))

    @contextmanager
    def visiting(self, buckets: Sequence[Bucket]) -> Iterator[None]:
        self._ahead = deque(buckets)
        self._free: deque[tuple[Buffers, Future[None] | None]] = deque((window, None) for window in self._windows)
        self._reading: dict[Bucket, tuple[Buffers, Future[None]]] = {}
        with ThreadPoolExecutor(1, "offload_dir") as self._writer, ThreadPoolExecutor(1, "offload_dir") as self._reader:
            self._read_ahead()
            yield
            for _, writing in self._free:
                self._wait(writing)

    def open(self, bucket: Bucket) -> Mapping[str, Column]:
        buffers, reading = self._reading[bucket]
        self._wait(reading)
        return {slot.name: Window(buffers[slot.name], bucket.share, slot.width) for slot in self._slots}

    def close(self, bucket: Bucket) -> None:
        buffers, _ = self._reading.pop(bucket)
        self._free.append((buffers, self._writer.submit(self._move, os.pwritev, self._parts(bucket, buffers))))
        self._read_ahead()

    def _read_ahead(self) -> None:
        while self._ahead and self._free:
            bucket, (buffers, writing) = self._ahead.popleft(), self._free.popleft()
            reading = self._reader.submit(self._move, os.preadv, self._parts(bucket, buffers), writing)
            self._reading[bucket] = buffers, reading

    def _parts(self, bucket: Bucket, buffers: Buffers) -> list[tuple[np.ndarray, int]]:
        """The bytes of each slot in the window, and their place in the file. The threads never touch a tensor."""
        first, length = self._starts[bucket.share.block] + bucket.share.local, bucket.share.length
        self._link.meter.disk_bytes += sum(length * _bytes(slot) for slot in self._slots)
        return [
            (
                tensors.as_array(buffers[slot.name]).view(np.uint8)[: length * _bytes(slot)],
                origin + first * _bytes(slot),
            )
            for slot, origin in zip(self._slots, self._origins, strict=False)
        ]

    def _move(
        self, call: Callable[..., int], parts: list[tuple[np.ndarray, int]], after: Future[None] | None = None
    ) -> None:
        if after is not None:
            after.result()
        for data, offset in parts:
            while len(data):
                done = call(self._file.fileno(), [data], offset)
                if not done:
                    raise OSError(errno.EIO, "the file has been cut short")
                data, offset = data[done:], offset + done

    def _wait(self, future: Future[None] | None) -> None:
        try:
            with self._link.meter.waiting():
                if future is not None:
                    future.result()
        except OSError as error:
            raise OSError(
                f"Could not read or write the optimizer state in --offload_dir {self._directory}: {error.strerror}. "
                "This run's state is incomplete. Resume from the last checkpoint, which is untouched."
            ) from error


def _bytes(slot: Slot) -> int:
    return slot.width * dtypes.itemsize(slot.dtype)
