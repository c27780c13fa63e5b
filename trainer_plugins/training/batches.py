"""The size of a batch."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.planning.fitting import Batch


def size_of(inputs: object) -> Batch:
    """By the largest tensor among them."""
    return largest_of(_sizes(inputs))


def largest_of(sizes: Iterable[Batch]) -> Batch:
    return max(sizes, key=lambda size: size.times(Batch(1, 1)), default=Batch(1, 1))


def _sizes(batch: object) -> Iterator[Batch]:
    """Tokens are rows by length. Of an image or a mask, the square root of its area serves as the length."""
    if isinstance(batch, Mapping | list | tuple):
        for value in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _sizes(value)
    elif isinstance(batch, Tensor | np.ndarray) and batch.ndim and all(batch.shape):
        rows, *others = batch.shape
        yield Batch(rows, round((others[-1] * others[-2]) ** 0.5) if len(others) > 2 else max(others[:1], default=1))
