"""A tensor's values that take no RAM: they lie in a file, or are computed from some that do whenever they are read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer_plugins.compat.paddle import modes, tensors
from trainer_plugins.foundation import dtypes
from trainer_plugins.memory import files
from trainer_plugins.memory.files import Extent, File

_CAST_BYTES = 1 << 20  # of the device that a change of type takes at a time
_BAND = 64  # rows that a transposition takes at a time, so that it reads and writes within the cache


@dataclass(frozen=True, eq=False)
class Filed:
    """It has either an `extent` or a way to `compute` the values. Arrays are in the types of `dtypes.numeric`."""

    shape: tuple[int, ...]
    dtype: str
    files: tuple[File, ...]
    extent: Extent | None = None
    compute: Callable[[], np.ndarray] | None = None

    @property
    def is_void(self) -> bool:
        return not self.files

    def values(self) -> np.ndarray:
        """Contiguous, in RAM of their own."""
        if self.extent:
            return self.extent.read().view(dtypes.numeric(self.dtype)).reshape(self.shape)
        assert self.compute
        return np.ascontiguousarray(self.compute())

    def elements(self, start: int, length: int) -> np.ndarray:
        if self.extent:
            size = dtypes.itemsize(self.dtype)
            return self.extent.part(start * size, length * size).read().view(dtypes.numeric(self.dtype))
        if self not in _computed:  # a writer asks for one piece after another
            forget_computed()
            _computed[self] = self.values().reshape(-1)
        return _computed[self][start : start + length]

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        if not self.extent:
            return self.elements(0, math.prod(self.shape)).reshape(self.shape)[numbers]
        found = np.empty((len(numbers), self.extent.size // self.shape[0]), np.uint8)
        for row, number in zip(found, numbers.tolist(), strict=True):
            self.extent.read_into(row, number * len(row))
        self.extent.file.check()
        return found.view(dtypes.numeric(self.dtype)).reshape(-1, *self.shape[1:])

    def box(self, ranges: Sequence[slice]) -> "Filed":
        """A range of whole rows stays a range of its file."""
        shape = tuple(one.stop - one.start for one in ranges)
        if shape == self.shape:
            return self
        if self.extent and shape[1:] == self.shape[1:]:
            row = self.extent.size // self.shape[0]
            return replace(self, shape=shape, extent=self.extent.part(ranges[0].start * row, shape[0] * row))
        return derived(shape, self.dtype, [self], lambda values: values[tuple(ranges)])

    def transposed(self, axes: Sequence[int] = (1, 0)) -> "Filed":
        shape = tuple(self.shape[axis] for axis in axes)
        turn = _turned if tuple(axes) == (1, 0) else lambda values: values.transpose(axes)
        return derived(shape, self.dtype, [self], turn)

    def cast(self, dtype: str) -> "Filed":
        return self if dtype == self.dtype else derived(self.shape, dtype, [self], lambda values: cast(values, dtype))


_computed: dict[Filed, np.ndarray] = {}  # one at most


def forget_computed() -> None:
    _computed.clear()


def in_extent(extent: Extent, shape: Sequence[int], dtype: str) -> Filed:
    return Filed(tuple(shape), dtype, (extent.file,), extent)


def in_scratch(values: np.ndarray, shape: Sequence[int], directory: str) -> Filed:
    extent = files.scratch_extent(directory, values.nbytes)
    extent.write(values)
    return in_extent(extent, shape, values.dtype.name)


def derived(shape: Sequence[int], dtype: str, parts: Sequence[Filed], function: Callable[..., np.ndarray]) -> Filed:
    """`function` gets the values of the `parts`."""
    used = tuple(dict.fromkeys(file for part in parts for file in part.files))
    return Filed(tuple(shape), dtype, used, compute=lambda: function(*(part.values() for part in parts)))


def void(shape: Sequence[int], dtype: str) -> Filed:
    """For values that were thrown away. It reads as NaN, which shows in whatever is made of it."""
    return Filed(tuple(shape), dtype, (), compute=lambda: np.full(shape, np.nan, dtypes.numeric(dtype)))


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """It rounds on the device, as the stock loaders do. Paddle's CPU rounds to bfloat16 in another way."""
    kind = dtypes.numeric(dtype)
    if values.dtype == kind or (values.dtype.name in dtypes.HALF and dtype == "float32"):
        return values.astype(kind, copy=False)
    source, result = tensors.of_numbers(values.ravel()), np.empty(values.size, kind)
    target, step = tensors.of_numbers(result), _CAST_BYTES // values.itemsize
    for start in range(0, values.size, step):
        length = min(step, values.size - start)
        staged = tensors.empty(length, source.dtype)
        tensors.copy(staged, tensors.view(source, start, length), _CAST_BYTES)
        tensors.copy(tensors.view(target, start, length), modes.without_casts(staged.astype, dtype), _CAST_BYTES)
    return result.reshape(values.shape)


def _turned(values: np.ndarray) -> np.ndarray:
    bits = values.view(f"u{values.itemsize}")  # NumPy copies its own types faster
    result = np.empty(values.shape[::-1], bits.dtype)
    for start in range(0, len(values), _BAND):
        result[:, start : start + _BAND] = bits[start : start + _BAND].T
    return result.view(values.dtype)
