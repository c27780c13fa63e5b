"""Ranges of files that hold weights: of the user's own files, which are only read, and of scratch files.

They are read with system calls and never mapped. A mapped file that is cut short ends the process with no message.
"""

import ctypes
import mmap
import os
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainer_plugins.memory import scratch

_libc = ctypes.CDLL(None)
_PUNCH_A_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


class WeightsFileError(OSError):
    """A file that holds weights is damaged, or is no longer what was loaded."""


class File:
    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name = descriptor, name
        weakref.finalize(self, os.close, descriptor)

    def check(self) -> None:
        """Raises unless its bytes are still those that were loaded."""

    def watch(self) -> None:
        """A run begins."""


class UsersFile(File):
    """It stays open, so a program may load from a temporary folder and remove that before it trains."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        super().__init__(os.open(self.path, os.O_RDONLY), str(self.path))
        self._stamp = _stamp(os.fstat(self.descriptor))
        self._is_watched = False

    def watch(self) -> None:
        self.check()
        self._is_watched = self.path.exists() and _stamp(self.path.stat()) == self._stamp

    def check(self) -> None:
        try:
            if _stamp(os.stat(self.name if self._is_watched else self.descriptor)) == self._stamp:
                return
            event = "has changed"
        except OSError:
            event = "has vanished"
        raise WeightsFileError(
            f"{self.path} {event} since the model was loaded, and weights are still read from it. Restore the file "
            "and start again, or resume from the last checkpoint. Leave it alone while the program runs."
        )


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


@dataclass(frozen=True, eq=False)
class Extent:
    """A range of a file, in bytes."""

    file: File
    offset: int
    size: int
    whole: "Extent | None" = None  # of which it is a part, and whose space it keeps

    def part(self, start: int, size: int) -> "Extent":
        return replace(self, offset=self.offset + start, size=size, whole=self.whole or self)

    def read(self) -> np.ndarray:
        self.read_into(found := np.empty(self.size, np.uint8))
        self.file.check()
        return found

    def read_into(self, target: np.ndarray, start: int = 0) -> None:
        """Fills an array of bytes, from byte `start` of the range on. The caller checks the file afterwards."""
        offset = self.offset + start
        while len(target):
            try:
                done, cause = os.preadv(self.file.descriptor, [target.data], offset), "it has been cut short"
            except OSError as error:
                done, cause = 0, str(error.strerror)
            if not done:
                self.file.check()
                raise WeightsFileError(f"Could not read weights from {self.file.name}: {cause}. Check the disk.")
            target, offset = target[done:], offset + done

    def write(self, values: np.ndarray) -> None:
        """Of a scratch file."""
        data, offset = values.reshape(-1).view(np.uint8), self.offset
        while len(data):
            done = os.pwritev(self.file.descriptor, [data.data], offset)
            data, offset = data[done:], offset + done

    def leave_the_cache(self) -> None:
        os.posix_fadvise(self.file.descriptor, self.offset, self.size, os.POSIX_FADV_DONTNEED)


class _ScratchFile(File):
    """One for all the weights in a directory, since a model of experts has more tensors than a process has files."""

    def __init__(self, directory: str) -> None:
        with scratch.create(directory, 0) as file:
            super().__init__(os.dup(file.fileno()), f"--offload_dir {directory}")
        self._directory, self._end = directory, 0
        self._free: dict[int, list[int]] = defaultdict(list)  # offsets, by size

    def take(self, size: int) -> Extent:
        room = max(size + -size % mmap.PAGESIZE, mmap.PAGESIZE)
        offset = self._free[room].pop() if self._free[room] else self._end
        scratch.reserve(self.descriptor, offset, room, self._directory)
        self._end = max(self._end, offset + room)
        extent = Extent(self, offset, size)
        weakref.finalize(extent, self._give_back, offset, room, os.getpid()).atexit = False  # type: ignore[misc]
        return extent

    def _give_back(self, offset: int, room: int, pid: int) -> None:
        if pid == os.getpid():  # a forked loader shares the file
            with suppress(AttributeError):  # a C library without the call keeps the space until the file is closed
                _libc.fallocate(self.descriptor, _PUNCH_A_HOLE, ctypes.c_int64(offset), ctypes.c_int64(room))
            self._free[room].append(offset)


_scratch_files: "weakref.WeakValueDictionary[tuple[str, int], _ScratchFile]" = weakref.WeakValueDictionary()


def scratch_extent(directory: str, size: int) -> Extent:
    """Its space is reserved, and is given back with the last reference to it."""
    key = directory, os.getpid()
    file = _scratch_files[key] = _scratch_files.get(key) or _ScratchFile(directory)
    return file.take(size)
