"""Which output layers answer a call with a stand-in for their logits, and so need no weights for it."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat.paddle.tensors import Tensor

deferred: ContextVar[frozenset[Layer]] = ContextVar("deferred", default=frozenset())  # each micro-batch has its own


def call_now(head: Layer, hidden: Tensor, options: Mapping[str, Any]) -> Tensor:
    token = deferred.set(frozenset())
    try:
        return head(hidden, **options)
    finally:
        deferred.reset(token)
