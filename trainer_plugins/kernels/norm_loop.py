"""Squared norms of rows."""

from typing import Any

import numpy as np

from trainer_plugins.kernels import threads
from trainer_plugins.kernels.elements import TOKENS, load
from trainer_plugins.kernels.threads import claim, kernel


@kernel("reassoc")
def _squares(cursor: Any, addresses: Any, lengths: Any, token: Any, sums: Any) -> None:
    turns = claim(cursor, range(0))
    while len(turns):
        # Batches go backwards, so that the update finds its first rows in the cache.
        for row in range(len(lengths) - turns.stop, len(lengths) - turns.start):
            at, total = addresses[row], sums.dtype.type(0)
            for i in range(lengths[row]):
                value = load(at, i, token)
                total += value * value
            sums[row] = total
        turns = claim(cursor, turns)


def squared_norms(addresses: np.ndarray, lengths: np.ndarray, dtype: str) -> np.ndarray:
    """A sum for each row. It does not depend on the number of threads."""
    sums = np.empty(len(lengths), np.float64 if dtype == "float64" else np.float32)
    threads.run(_squares, len(lengths), int(lengths.sum()), addresses, lengths, TOKENS[dtype], sums)
    return sums
