"""Codes and scales of weights, and their expansion on the device: see Note [Rounded weights]."""

from functools import cache
from typing import NamedTuple

import numpy as np
import paddle
from paddle import _C_ops

from trainer_plugins.compat.paddle import modes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes
from trainer_plugins.kernels import rounding_loop
from trainer_plugins.memory import files, host_memory
from trainer_plugins.memory.files import Extent
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.pages import Page, Pager
from trainer_plugins.memory.pressure import Cost
from trainer_plugins.planning.rounding import BLOCK, LEVEL_UNIT, LEVELS

_LEVELS = np.array(LEVELS, np.float32) / LEVEL_UNIT
assert BLOCK == rounding_loop.BLOCK


class Form(NamedTuple):
    """How and where weights are kept rounded. With no directory and not on the device, they are in RAM."""

    bits: int
    directory: str | None = None
    on_device: bool = False
    pager: Pager | None = None  # with which those on the device can give way


class Stretch(NamedTuple):
    """A flat array, in memory or in a file."""

    holder: Tensor | Extent | Page
    length: int
    dtype: str
    start: int = 0  # in a page

    def in_memory(self) -> Tensor:
        holder = self.holder
        return tensors.view(holder.get(), self.start, self.length) if isinstance(holder, Page) else holder

    def part(self, start: int, length: int) -> "Stretch":
        if isinstance(self.holder, Page):
            return Stretch(self.holder, length, self.dtype, self.start + start)
        if isinstance(self.holder, Extent):
            size = dtypes.itemsize(self.dtype)
            return Stretch(self.holder.part(start * size, length * size), length, self.dtype)
        return Stretch(tensors.view(self.holder, start, length), length, self.dtype)

    def write(self, values: np.ndarray, link: Link) -> None:
        if isinstance(self.holder, Extent):
            return self.holder.write(values)
        link.copy(self.in_memory(), tensors.of_numbers(values.view(dtypes.numeric(self.dtype))))

    def read(self, link: Link) -> np.ndarray:
        return self.holder.read() if isinstance(self.holder, Extent) else link.host_bytes(self.in_memory())


class Rounded(NamedTuple):
    """Whole blocks of elements. The weights of a group are parts of one, so that they expand together."""

    form: Form
    codes: Stretch
    scales: Stretch

    def part(self, start: int, length: int) -> "Rounded":
        bits, blocks = self.form.bits, -(-length // BLOCK)
        codes = self.codes.part(start * bits // 8, blocks * BLOCK * bits // 8)
        return Rounded(self.form, codes, self.scales.part(start // BLOCK, blocks))

    def fill(self, values: np.ndarray, link: Link) -> bool:
        """Rounds flat values into it. False if any is NaN or infinite."""
        if len(values) % BLOCK:
            values = np.concatenate([values, np.zeros(-len(values) % BLOCK, values.dtype)])
        codes, scales = np.empty(self.codes.length, np.uint8), np.empty(self.scales.length, values.dtype)
        is_finite = rounding_loop.round_blocks(values, scales, codes, _LEVELS if self.form.bits == 4 else None)
        self.codes.write(codes, link)
        self.scales.write(scales, link)
        return is_finite

    def copy_from(self, other: "Rounded", link: Link) -> None:
        self.codes.write(other.codes.read(link), link)
        self.scales.write(other.scales.read(link), link)


def allocate(length: int, dtype: str, form: Form, link: Link) -> Rounded:
    def stretch(count: int, kind: str) -> Stretch:
        if form.on_device and form.pager:
            return Stretch(form.pager.page(count, kind, Cost.WEIGHTS), count, kind)
        if form.on_device:
            return Stretch(link.zeros(count, kind), count, kind)
        if form.directory:
            return Stretch(files.scratch_extent(form.directory, count * dtypes.itemsize(kind)), count, kind)
        return Stretch(host_memory.zeros([count], kind, Copied.EACH_PASS)[0], count, kind)

    codes = stretch(length * form.bits // 8, "int8" if form.bits == 8 else "uint8")
    return Rounded(form, codes, stretch(length // BLOCK, dtype))


def expand(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """The flat weights, from tensors on the device."""
    return modes.without_casts(_expand, codes, scales, bits)


def _expand(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    blocks = scales.shape[0]
    if bits == 8:
        levels = _C_ops.cast(codes, scales.dtype)
    else:
        table = _pairs(tensors.dtype_name(scales.dtype), paddle.get_device())
        levels = _C_ops.gather(table, _C_ops.cast(codes, paddle.int32), 0)
    weights = _C_ops.multiply_(tensors.reshaped(levels, [blocks, BLOCK]), tensors.reshaped(scales, [blocks, 1]))
    return tensors.reshaped(weights, [blocks * BLOCK])


@cache
def _pairs(dtype: str, device: str) -> Tensor:
    """The two levels that each byte stands for."""
    pairs = np.stack([np.tile(_LEVELS, 16), np.repeat(_LEVELS, 16)], axis=1).astype(dtypes.numeric(dtype))
    table = paddle.empty(pairs.shape, dtype)
    tensors.copy(table, tensors.of_numbers(pairs), pairs.nbytes)
    return table
