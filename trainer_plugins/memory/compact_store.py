"""Compact state: a store of codes, the scales of 8-bit moments, and the float32 values that the codes stand for."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.kernels import coding_loop
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.columns import Column
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.stores import Store
from trainer_plugins.memory.upper_halves import UpperHalves
from trainer_plugins.memory.values import Values
from trainer_plugins.planning.compact import GROUP, SCALE_BYTES, UPPER, scales_of
from trainer_plugins.planning.layout import Bucket, Layout, Rows, Span
from trainer_plugins.planning.specs import MASTER


class _Scales(Column):
    """One for each group. Groups are counted from the start of each row."""

    dtype, on_host, tensors = "int16", True, None

    def __init__(self, rows: Rows) -> None:
        self._positions = rows.positions
        self._firsts = np.concatenate([[0], (-(-rows.length // GROUP)).cumsum()])
        (self._buffer,) = host_memory.zeros([int(self._firsts[-1]) + 1], self.dtype, Copied.NEVER)

    def view(self, span: Span) -> Tensor:
        raise TypeError("Scales do not follow elements.")

    def addresses(self, rows: Rows) -> np.ndarray:
        return self._buffer.data_ptr() + SCALE_BYTES * self._firsts[self._positions.searchsorted(rows.positions)]


class CompactStore(Store):
    def __init__(self, codes: Store, layout: Layout, weights: Column, directory: str | None) -> None:
        """Unless `codes` has the master weights' upper halves, those are the `weights`."""
        self._codes, self._layout = codes, layout
        self.columns, self.resident = codes.columns, codes.resident
        is_shared = MASTER in self.columns and self.is_coded(MASTER) and UPPER not in self.columns
        self.shared = UpperHalves(weights, directory) if is_shared else None
        self._upper: Column = self.shared or self.columns.get(UPPER) or weights
        eight_bits = [name for name, column in codes.columns.items() if column.dtype == "uint8"]
        self._scales = {scales_of(name): _Scales(layout.rows) for name in eight_bits}

    def before_update(self, active: np.ndarray) -> None:
        if self.shared:
            self.shared.restore(active)

    def visiting(self, buckets: Sequence[Bucket]) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._codes.visiting(buckets)

    def open(self, bucket: Bucket) -> Mapping[str, Column]:
        return {**self._codes.open(bucket), **self._scales}

    def close(self, bucket: Bucket) -> None:
        self._codes.close(bucket)

    def is_coded(self, name: str) -> bool:
        return self.columns[name].dtype != "float32"

    def values(self, name: str, link: Link) -> Values:
        if not self.is_coded(name):
            return super().values(name, link)
        beside = self._upper if name == MASTER else self._scales.get(scales_of(name), self.columns[name])
        return _Coded(self.columns[name], beside, self._layout.rows, link, signed=name == "moment1")


class _Coded(Values):
    dtype, width = "float32", 1

    def __init__(self, codes: Column, beside: Column, rows: Rows, link: Link, *, signed: bool) -> None:
        self._codes, self._beside, self._rows, self._link, self._signed = codes, beside, rows, link, signed

    def read(self, span: Span) -> Tensor:
        self._link.worker.finish()
        rows = self._rows.around(span)
        plain = devices.host_zeros(int(rows.length.sum()), self.dtype)
        self._convert(rows, plain, encodes=False)
        return tensors.view(plain, span.start - int(rows.start[0]), span.length)

    def write(self, segment: Span, values: Tensor) -> None:
        self._link.worker.finish()
        plain, beside = self._link.to_host(values), self._beside
        with beside.replacing(segment, plain) if isinstance(beside, UpperHalves) else nullcontext():
            self._convert(Rows([segment]), plain, encodes=True)

    def _convert(self, rows: Rows, plain: Tensor, *, encodes: bool) -> None:
        values = plain.data_ptr() + (rows.start - rows.start[0]) * plain.element_size()
        at = np.array([values, self._codes.addresses(rows), self._beside.addresses(rows)])
        coding_loop.convert(rows.length, at, self._codes.dtype, signed=self._signed, encodes=encodes)
