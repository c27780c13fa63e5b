"""Rounds weights to codes and scales: see Note [Rounded weights]."""

from itertools import pairwise
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from trainer_plugins.kernels import threads
from trainer_plugins.kernels.elements import TOKENS, load, round_to, store
from trainer_plugins.kernels.threads import claim, kernel

BLOCK = 32
_ROW = 64 * BLOCK  # elements that go through each loop together
_INFINITY = 0xFF000000  # as a key
_ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves the nearest integer in the lowest bits


@intrinsic
def _bits(_: Any, value: Any) -> Any:
    return types.uint32(types.float32), lambda c, builder, _, a: builder.bitcast(a[0], c.get_value_type(types.uint32))


@intrinsic
def _number(_: Any, bits: Any) -> Any:
    return types.float32(types.uint32), lambda c, builder, _, a: builder.bitcast(a[0], c.get_value_type(types.float32))


@kernel()
def _steps(source: int, scales: int, blocks: int, token: Any, per_extreme: Any, unit: Any, steps: Any) -> bool:
    """Writes the scales, and each element as a whole number of `1 / unit` of its scale. False if any is not finite."""
    worst = np.uint32(0)
    for block in range(blocks):
        first, key = block * BLOCK, np.uint32(0)
        for i in range(BLOCK):  # with the sign moved to the end, the largest key is of the largest magnitude
            bits = _bits(load(source, first + i, token))
            key = max(key, np.uint32((bits << np.uint32(1)) | (bits >> np.uint32(31))))
        worst = max(worst, key)
        scale = round_to(_number(np.uint32((key >> np.uint32(1)) | (key << np.uint32(31)))) * per_extreme, token)
        store(scales, block, token, scale)
        factor = unit / scale if abs(scale) > np.float32(1e-30) else np.float32(0)
        for i in range(BLOCK):
            steps[first + i] = np.int16(_bits(load(source, first + i, token) * factor + _ROUNDER))
    return bool(worst < _INFINITY)


@kernel()
def _round(cursor: Any, source: int, scales: int, codes: Any, token: Any, borders: Any, unit: Any, ok: Any) -> None:
    """With no `borders`, a code has 8 bits."""
    length = len(codes) * (2 if len(borders) else 1)
    steps, counts = np.empty(_ROW, np.int16), np.empty(_ROW, np.uint8)
    pairs, size = counts.view(np.uint16), token.itemsize
    per_extreme = np.float32(1 if len(borders) else -1 / 128)
    rows = claim(cursor, range(0))
    while len(rows):
        for row in rows:
            first = row * _ROW
            count = min(_ROW, length - first)
            at, scales_at = source + first * size, scales + first // BLOCK * size
            if not _steps(at, scales_at, count // BLOCK, token, per_extreme, unit, steps):
                ok[0] = False
            if len(borders):
                for i in range(count):
                    step, code = steps[i], np.int16(0)
                    for border in range(15):
                        code = np.int16(code + np.int16(step > borders[border]))
                    counts[i] = code
                packed = codes[first // 2 : (first + count) // 2]
                for i in range(count // 2):
                    packed[i] = pairs[i] | (pairs[i] >> np.uint16(4))
            else:
                own = codes[first : first + count]
                for i in range(count):
                    own[i] = max(min(steps[i], np.int16(127)), np.int16(-128))
        rows = claim(cursor, rows)


def round_blocks(values: np.ndarray, scales: np.ndarray, codes: np.ndarray, levels: np.ndarray | None) -> bool:
    """Of whole blocks. `levels` are the 16 fractions of a scale that 4 bits select. False if a value is not finite."""
    unit = 1 if levels is None else 1 << 13
    borders = [] if levels is None else [(low + high) / 2 * unit for low, high in pairwise(levels.tolist())]
    is_finite, token = np.ones(1, np.bool_), TOKENS[values.dtype.name]
    arguments = values.ctypes.data, scales.ctypes.data, codes, token, np.array(borders, np.int16), np.float32(unit)
    threads.run(_round, -(-len(values) // _ROW), len(values), *arguments, is_finite)
    return bool(is_finite[0])
