"""Whether a layer is Paddle's or a trainer's own, whose habits we know, or runs code of the user's."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat.paddle import callers
from trainer_plugins.foundation.patches import is_foreign
from trainer_plugins.hooks import layer_hooks


def is_stock(layer: Layer) -> bool:
    """Whether only Paddle's or a trainer's code runs when it is called, that of its sublayers aside."""
    kind: Any = type(layer)
    return (
        _is_stock_class(kind, kind.forward) and not is_foreign(layer, "forward") and not layer_hooks.has_foreign(layer)
    )


@lru_cache(256)
def _is_stock_class(kind: type, forward: Callable[..., object]) -> bool:
    """A subclass that only sets its layer up in another way counts too. A patched `forward` does not."""
    own = [base for base in kind.__mro__ if base is not object and not callers.is_framework(base.__module__)]
    if any(callable(member) for base in own for name, member in vars(base).items() if name != "__init__"):
        return False
    return callers.is_framework(getattr(forward, "__globals__", {}).get("__name__", ""))
