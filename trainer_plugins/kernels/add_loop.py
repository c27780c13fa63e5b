"""Adding one run of elements to another, of any float types."""

from typing import Any

from trainer_plugins.kernels import threads
from trainer_plugins.kernels.elements import TOKENS, load, store
from trainer_plugins.kernels.threads import claim, kernel

_ROW = 1 << 16


@kernel()
def _add(cursor: Any, into: int, into_type: Any, values: int, values_type: Any, length: int, first: bool) -> None:
    rows = claim(cursor, range(0))
    while len(rows):
        for i in range(rows.start * _ROW, min(rows.stop * _ROW, length)):
            value = load(values, i, values_type)
            store(into, i, into_type, value if first else load(into, i, into_type) + value)
        rows = claim(cursor, rows)


def add(into: int, into_dtype: str, values: int, values_dtype: str, length: int, first: bool) -> None:
    """Both are addresses. The `first` values replace what is there."""
    threads.run(_add, -(-length // _ROW), length, into, TOKENS[into_dtype], values, TOKENS[values_dtype], length, first)
