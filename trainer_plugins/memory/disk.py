"""State in scratch files, which passes through a few windows of RAM: read ahead and written behind."""

import errno
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import IO

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.foundation import dtypes, mapped
from trainer_plugins.foundation.pools import Pool
from trainer_plugins.memory import scratch
from trainer_plugins.memory.columns import Blocks, Column, Window
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.stores import Store
from trainer_plugins.planning.depths import DISK_WINDOWS
from trainer_plugins.planning.layout import Bucket, Layout
from trainer_plugins.planning.specs import SlotSpec


class DiskStore(Store):
    """Steps read and write the files. `columns` map them, for checkpoints and for whoever asks for the state.

    Each slot has a file and a thread of its own, since a file system takes one write to a file at a time.
    """

    resident = False

    def __init__(self, layout: Layout, slots: Sequence[SlotSpec], link: Link, directory: str, copied: Copied) -> None:
        self._slots, self._link, self._directory = slots, link, directory
        self._starts = [0, *accumulate(layout.lengths(whole=False))]
        needed = self._starts[-1] * sum(slot.element_bytes for slot in slots)
        self._files = [scratch.create(directory, self._starts[-1] * slot.element_bytes, needed) for slot in slots]
        self.columns = {}
        for slot, file in zip(slots, self._files, strict=True):
            weakref.finalize(self, file.close)
            values = mapped.map_file(file, writable=True).view(dtypes.stored(slot.dtype))
            blocks = np.split(values, [start * slot.width for start in self._starts[1:-1]])
            self.columns[slot.name] = Blocks([tensors.from_array(block) for block in blocks], width=slot.width)
        self._windows = [
            [
                link.staging.buffer(("disk", turn, s.name), layout.largest_share * s.width, s.dtype, copied)
                for s in slots
            ]
            for turn in range(min(DISK_WINDOWS, len(layout.buckets)))
        ]
        # The threads never touch a tensor.
        self._bytes = [[tensors.as_array(buffer).view(np.uint8) for buffer in window] for window in self._windows]

    @contextmanager
    def visiting(self, buckets: Sequence[Bucket]) -> Iterator[None]:
        self._ahead = deque(buckets)
        self._window_of: dict[Bucket, int] = {}
        with ExitStack() as stack:
            self._threads = [stack.enter_context(Pool(1, "offload_dir")) for _ in self._slots]
            self._moving = [self._exchange(window, None) for window in range(len(self._windows))]
            yield
            for futures in self._moving:
                self._wait(futures)

    def open(self, bucket: Bucket) -> Mapping[str, Column]:
        window = self._window_of[bucket]
        self._wait(self._moving[window])
        buffers = zip(self._slots, self._windows[window], strict=True)
        return {slot.name: Window(buffer, bucket.share, slot.width) for slot, buffer in buffers}

    def close(self, bucket: Bucket) -> None:
        window = self._window_of.pop(bucket)
        self._moving[window] = self._exchange(window, bucket)

    def _exchange(self, window: int, leaving: Bucket | None) -> list[Future[None]]:
        """Starts to write out the bucket that is `leaving` the window, and then to read the next one into it."""
        moves = [] if leaving is None else [(os.pwritev, leaving.share)]
        if self._ahead:
            coming = self._ahead.popleft()
            self._window_of[coming] = window
            moves.append((os.preadv, coming.share))
        futures = []
        for slot, thread, file, data in zip(self._slots, self._threads, self._files, self._bytes[window], strict=True):
            size = slot.element_bytes
            parts = [(call, data[: s.length * size], (self._starts[s.block] + s.local) * size) for call, s in moves]
            self._link.meter.disk_bytes += sum(len(part) for _, part, _ in parts)
            futures.append(thread.submit(move, file, parts))
        return futures

    def _wait(self, futures: list[Future[None]]) -> None:
        try:
            with self._link.meter.waiting():
                for future in futures:
                    future.result()
        except OSError as error:
            raise OSError(
                f"Could not read or write the optimizer state in --offload_dir {self._directory}: {error.strerror}. "
                "This run's state is incomplete. Resume from the last checkpoint, which is untouched."
            ) from error


def move(file: IO[bytes], parts: Sequence[tuple[Callable[..., int], np.ndarray, int]]) -> None:
    for call, data, offset in parts:
        while len(data):
            done = call(file.fileno(), [data], offset)
            if not done:
                raise OSError(errno.EIO, "the file has been cut short")
            data, offset = data[done:], offset + done
