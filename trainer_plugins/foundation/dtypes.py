"""Element types, by Paddle's names, as NumPy sees them."""

from functools import cache

import ml_dtypes
import numpy as np

HALF = ("float16", "bfloat16")
FLOATS = (*HALF, "float32", "float64")


def numeric(dtype: str) -> np.dtype:
    """The type to compute with."""
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def stored(dtype: str) -> np.dtype:
    """The type that Paddle exchanges with NumPy: uint16 stands for bfloat16."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


@cache
def itemsize(dtype: str) -> int:
    return stored(dtype).itemsize


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """`values` as float64, after a trip through `dtype`."""
    with np.errstate(over="ignore"):
        return values.astype(numeric(dtype)).astype(np.float64)
