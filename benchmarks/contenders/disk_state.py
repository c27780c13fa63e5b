"""The bf16 step with its state on disk, and the ceiling: a pass that only reads and writes as much of a file."""

import math
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.contenders.paddle_adamw import Stock
from benchmarks.shapes import Shape, count
from trainer_plugins import OffloadCallback
from trainer_plugins.buckets import Layout
from trainer_plugins.step.lane_plan import PIPELINE_ELEMENTS
from trainer_plugins.storage.disk import WINDOWS

SLOTS, SLOT_BYTES = 3, 4  # two moments and the master weights, in fp32


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


class OnDisk(Stock):
    """Keeps in the file `ram_report` how far its peak RSS has risen above that of the weights and gradients."""

    def __init__(self, shapes: list[Shape], directory: str, bucket_mb: float, ram_report: str) -> None:
        def offload(workload: Stock) -> None:
            callback = OffloadCallback(bucket_mb=bucket_mb, directory=directory)
            callback.on_train_begin(None, None, None, optimizer=workload.optimizer)

        tiny = Stock([(64,)], "bfloat16")  # loads the kernels, whose memory is not the state's
        offload(tiny)
        tiny.refill()
        tiny.step()

        super().__init__(shapes, "bfloat16")
        super().refill()
        self.ram_report = Path(ram_report)
        Path("/proc/self/clear_refs").write_text("5")  # starts a new peak
        self.baseline = resident_bytes("VmRSS")
        offload(self)

    def refill(self) -> None:
        """The step leaves the gradients as they are, so this untimed moment serves for the report."""
        self.ram_report.write_text(str(resident_bytes("VmHWM") - self.baseline))


class FilePass:
    """One thread reads and one writes, with buffered I/O, in the step's pieces and through as many windows."""

    def __init__(self, shapes: list[Shape], directory: str, bucket_mb: float) -> None:
        layout = Layout(
            [math.prod(shape) for shape in shapes], min(int(bucket_mb * 2**20) // SLOT_BYTES, PIPELINE_ELEMENTS)
        )
        self.sizes = [bucket.share.length * SLOT_BYTES for bucket in layout.buckets]
        self.column = sum(self.sizes)
        if not count(shapes) * SLOT_BYTES <= self.column <= 1.01 * count(shapes) * SLOT_BYTES:
            raise RuntimeError("The pieces do not add up to the state, so this would be no ceiling.")
        self.file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        os.posix_fallocate(self.file.fileno(), 0, SLOTS * self.column)
        self.windows = np.ones((WINDOWS, SLOTS, max(self.sizes)), np.uint8)
        self.reader, self.writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        start = 0
        for size in self.sizes:  # real values: a disk may skip blocks of zeros
            self.move(os.pwritev, self.windows[0, :, :size], start, None)
            start += size

    def refill(self) -> None:
        pass

    def step(self) -> None:
        writes: list[Future[None]] = []
        start = 0
        for turn, size in enumerate(self.sizes):
            window = self.windows[turn % WINDOWS, :, :size]
            read = self.reader.submit(
                self.move, os.preadv, window, start, writes[-WINDOWS] if turn >= WINDOWS else None
            )
            writes.append(self.writer.submit(self.move, os.pwritev, window, start, read))
            start += size
        for write in writes:
            write.result()

    def move(self, call: Callable[..., int], window: np.ndarray, start: int, after: Future[None] | None) -> None:
        if after:
            after.result()
        for slot, data in enumerate(window):
            if call(self.file.fileno(), [data], slot * self.column + start) != len(data):
                raise OSError("A read or write was cut short.")
