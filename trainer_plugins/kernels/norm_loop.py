"""Squared norms of rows."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trainer_plugins.kernels import codes, threads
from trainer_plugins.kernels.elements import TOKENS, load
from trainer_plugins.kernels.threads import claim, kernel
from trainer_plugins.kernels.vectors import F32, LANES, Group, Vector


@intrinsic
def _squares_of_groups(_: Any, address: Any, count: Any, token: Any) -> Any:
    """Written out, because a loop that numba vectorises cannot prefetch."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        sums = cgutils.alloca_once_value(builder, Vector.splat(builder, F32(0)).value)
        with cgutils.for_range(builder, args[1]) as loop:
            values = codes.load_float(Group(builder, loop.index, None), codes.Place(args[0], token.dtype))
            builder.store((values * values + Vector(builder, builder.load(sums))).value, sums)
        return Vector(builder, builder.load(sums)).total()

    return types.float32(types.int64, types.int64, token), emit


@kernel("reassoc")
def _squares(cursor: Any, addresses: Any, lengths: Any, token: Any, sums: Any) -> None:
    turns = claim(cursor, range(0))
    while len(turns):
        # Batches go backwards, so that the update finds its first rows in the cache.
        for row in range(len(lengths) - turns.stop, len(lengths) - turns.start):
            at, groups = addresses[row], lengths[row] // LANES if sums.itemsize == 4 else 0
            total = sums.dtype.type(_squares_of_groups(at, groups, token))
            for i in range(groups * LANES, lengths[row]):
                value = load(at, i, token)
                total += value * value
            sums[row] = total
        turns = claim(cursor, turns)


def squared_norms(addresses: np.ndarray, lengths: np.ndarray, dtype: str) -> np.ndarray:
    """A sum for each row. It does not depend on the number of threads."""
    sums = np.empty(len(lengths), np.float64 if dtype == "float64" else np.float32)
    threads.run(_squares, len(lengths), int(lengths.sum()), addresses, lengths, TOKENS[dtype], sums)
    return sums
