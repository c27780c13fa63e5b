"""Which output layers answer a call with a stand-in for their logits, and so need no weights for it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat.paddle.tensors import Tensor

deferred: ContextVar[frozenset[Layer]] = ContextVar("deferred", default=frozenset())  # each micro-batch has its own


@contextmanager
def deferring(heads: Iterable[Layer]) -> Iterator[None]:
    """Inside, these and no others."""
    token = deferred.set(frozenset(heads))
    try:
        yield
    finally:
        deferred.reset(token)


def call_now(head: Layer, hidden: Tensor, options: Mapping[str, Any]) -> Tensor:
    with deferring(()):
        return head(hidden, **options)
