"""`--offload_frozen_bits`: which weights are rounded, and what they then take.

Note [Rounded weights]
Each `BLOCK` elements of a matrix, in the order of its memory, share one scale, of the weight's own type. An element is
its code's level times that scale. The scale has the sign that puts the block's largest magnitude on the level furthest
from zero, so that this one is kept as exactly as the scale, and the levels need not be symmetric.
- With 8 bits the code is the level, from -128 to 127.
- With 4 bits it selects one of `LEVELS`, and two codes share a byte, the first in its lower half. The levels minimise
  the squared error for blocks drawn from Student's t with 12 degrees of freedom, whose tails are those of trained
  weights. Each is a multiple of 1/256, so every float type holds it exactly.
"""

import re
from collections.abc import Iterable, Sequence

from trainer_plugins.foundation import dtypes

BITS = (8, 4)
BLOCK = 32
LEVEL_UNIT = 256
LEVELS = (-221, -171, -132, -100, -72, -46, -23, 0, 22, 44, 68, 94, 123, 157, 200, 256)
DTYPES = (*dtypes.HALF, "float32")
OPERATOR_BYTES = {8: 7, 4: 10.5}  # that the device reads and writes to expand a half-precision element

# A small error in a router sends a token to another expert, and adapters are small and may be all that differs.
_EXACT_NAMES = r"\w*expert_gate|gate|router|lora_\w+|\w*norm\w*|\w*embed\w*|\w*bias"
_EXACT_PARTS = re.compile(rf"(^|\.)({_EXACT_NAMES})(\.|$)", re.IGNORECASE)
_CODE_DTYPES = ("int8", "uint8", "int16", "int32", "float8")  # as they begin; masks are bool, and positions int64


def is_quantised(matrix_dtypes: Iterable[str]) -> bool:
    """Of a layer, by the types of its matrices. Its float ones are then scales, and an error in one spoils a block."""
    return any(dtype.startswith(_CODE_DTYPES) for dtype in matrix_dtypes)


def suits(path: str, shape: Sequence[int], dtype: str) -> bool:
    """Of a frozen parameter in a repeated block, by its path in the model."""
    return len(shape) > 1 and dtype in DTYPES and not _EXACT_PARTS.search(path)


def temporary_bytes(elements: int, bits: int) -> int:
    """What expanding takes on the device beside codes, scales and weights: each byte of 4-bit codes as an int32."""
    return 2 * elements * (bits == 4)


def stored_bytes(elements: int, dtype: str, bits: int | None) -> int:
    size = dtypes.itemsize(dtype)
    return elements * size if bits is None else elements * bits // 8 + -(-elements // BLOCK) * size
