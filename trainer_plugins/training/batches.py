"""Sees the batches of a step before its first one runs."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice

import numpy as np

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.planning.fitting import Batch

_END = object()


class Lookahead:
    """Gives a loader a subclass through whose iteration it can read ahead. The order of the batches stays."""

    def __init__(self, loader: Iterable[object], patches: Patches) -> None:
        self._source: Iterator[object] = iter(())
        self._ahead: deque[object] = deque()
        self._current: object = None
        kind = type(loader)
        try:
            loader.__class__ = type(kind.__name__, (kind,), {"__iter__": lambda _: self._over(kind.__iter__(loader))})
        except TypeError as error:
            raise ValueError(
                f"--offload_auto cannot watch the batches of a {kind.__name__}. Return a paddle.io.DataLoader from "
                "get_train_dataloader, or choose the flags yourself."
            ) from error
        patches.also(lambda: setattr(loader, "__class__", kind))

    def largest(self, count: int) -> Batch:
        """Of the batch that the trainer has just got and those that follow, `count` in all."""
        self._ahead.extend(islice(self._source, max(0, count - 1 - len(self._ahead))))
        return size_of([self._current, *self._ahead])

    def ends_within(self, count: int) -> bool:
        """Whether `largest` has found fewer batches than that."""
        return len(self._ahead) + 1 < count

    def _over(self, source: Iterator[object]) -> Iterator[object]:
        self._source = source = chain(source)  # Paddle's loader fails if it is asked again after its end
        self._ahead.clear()
        while (batch := self._ahead.popleft() if self._ahead else next(source, _END)) is not _END:
            self._current = batch
            yield batch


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
