"""Scratch files. They have no name, so each run and rank has its own and the system removes them, even after a kill."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes, mapped
from trainer_plugins.foundation.log import size_text


def check_room(directory: str, size: int) -> None:
    """Creates the directory if it is missing."""
    create(directory, 0, size).close()
    if (free := shutil.disk_usage(directory).free) < size:
        raise _refusal(directory, size, f"it has {size_text(free)} free")


def create(directory: str, size: int, needed: int | None = None) -> IO[bytes]:
    """A file of zeros whose space is reserved, so that no later write can run out of it."""
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
    except OSError as error:
        raise _refusal(directory, needed or size, error.strerror) from error
    reserve(file.fileno(), 0, max(size, 1), directory, needed)
    return file


def reserve(descriptor: int, offset: int, size: int, directory: str, needed: int | None = None) -> None:
    try:
        os.posix_fallocate(descriptor, offset, size)
    except OSError as error:
        raise _refusal(directory, needed or offset + size, error.strerror) from error


def buffers(directory: str, lengths: Sequence[int], dtype: str) -> list[Tensor]:
    """Host tensors over one such file."""
    *starts, total = accumulate(lengths, initial=0)
    with create(directory, total * dtypes.itemsize(dtype)) as file:
        values = mapped.map_file(file, writable=True).view(dtypes.stored(dtype))
    return [tensors.from_array(part) for part in np.split(values, starts[1:])]


def _refusal(directory: str, size: int, cause: str | None) -> OSError:
    return OSError(
        f"--offload_dir {directory} cannot take what is offloaded, which needs {size:,} bytes ({size_text(size)}): "
        f"{cause}. Choose a writable directory with that much room."
    )
