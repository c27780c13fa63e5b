"""The bf16 step with its state on disk, and the ceiling: a pass that only reads and writes as much of a file."""

import math
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.contenders.paddle_adamw import Stock
from benchmarks.shapes import Shape, count
from trainer_plugins import OffloadCallback
from trainer_plugins.planning.depths import PIPELINE_ELEMENTS
from trainer_plugins.planning.layout import Layout

SLOTS, SLOT_BYTES = 3, 4  # two moments and the master weights, in fp32


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def evict(directory: str) -> None:
    """Writes this process's files in `directory` to the disk and drops them from the cache, as a lack of RAM would."""
    for link in Path("/proc/self/fd").iterdir():
        if link.resolve().parent == Path(directory).resolve():
            os.fdatasync(int(link.name))
            os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


class OnDisk(Stock):
    """Keeps in the file `ram_report` how far its peak RSS has risen above that of the weights and gradients."""

    def __init__(
        self, shapes: list[Shape], directory: str, bucket_mb: float, cached: bool, ram_report: str, bits: int = 32
    ) -> None:
        def offload(workload: Stock) -> None:
            callback = OffloadCallback(bucket_mb=bucket_mb, directory=directory, state_bits=bits)
            callback.on_train_begin(None, None, None, optimizer=workload.optimizer)

        tiny = Stock([(64,), (64, 64)], "bfloat16")  # loads the kernels, whose memory is not the state's
        offload(tiny)
        tiny.refill()
        tiny.step()

        super().__init__(shapes, "bfloat16")
        super().refill()
        self.directory, self.cached, self.ram_report = directory, cached, Path(ram_report)
        Path("/proc/self/clear_refs").write_text("5")  # starts a new peak
        self.baseline = resident_bytes("VmRSS")
        offload(self)

    def refill(self) -> None:
        """The step leaves the gradients as they are, so this untimed moment serves for the report."""
        self.ram_report.write_text(str(resident_bytes("VmHWM") - self.baseline))

    def step(self) -> None:
        super().step()
        if not self.cached:
            evict(self.directory)


class FilePass:
    """A thread for each slot reads its file and writes it back, with buffered I/O, in the step's pieces."""

    def __init__(self, shapes: list[Shape], directory: str, bucket_mb: float, cached: bool) -> None:
        self.directory, self.cached = directory, cached
        layout = Layout(
            [math.prod(shape) for shape in shapes], min(int(bucket_mb * 2**20) // SLOT_BYTES, PIPELINE_ELEMENTS)
        )
        self.sizes = [bucket.share.length * SLOT_BYTES for bucket in layout.buckets]
        if not count(shapes) * SLOT_BYTES <= sum(self.sizes) <= 1.01 * count(shapes) * SLOT_BYTES:
            raise RuntimeError("The pieces do not add up to the state, so this would be no ceiling.")
        self.files = [tempfile.TemporaryFile(dir=directory, buffering=0) for _ in range(SLOTS)]  # noqa: SIM115
        self.windows = np.ones((SLOTS, max(self.sizes)), np.uint8)
        self.threads = ThreadPoolExecutor(SLOTS)
        for slot, file in enumerate(self.files):
            os.posix_fallocate(file.fileno(), 0, sum(self.sizes))
            self.sweep(slot, (os.pwritev,))  # real values: a disk may skip blocks of zeros

    def refill(self) -> None:
        pass

    def step(self) -> None:
        list(self.threads.map(self.sweep, range(SLOTS)))
        if not self.cached:
            evict(self.directory)

    def sweep(self, slot: int, calls: tuple[Callable[..., int], ...] = (os.preadv, os.pwritev)) -> None:
        start = 0
        for size in self.sizes:
            for call in calls:
                if call(self.files[slot].fileno(), [self.windows[slot, :size]], start) != size:
                    raise OSError("A read or write was cut short.")
            start += size
