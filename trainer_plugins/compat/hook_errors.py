"""Errors of hooks that run in the backward pass. Paddle prints such an error, and raises one that says nothing."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_latest: list[Exception] = []


def remembering(hook: Callable[P, T]) -> Callable[P, T]:
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            _latest[:] = [error]
            raise

    return call


def revealing(original: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls `original`, which runs a backward pass."""
    _latest.clear()
    try:
        return original(*args, **kwargs)
    except OSError:
        if _latest:
            raise _latest.pop() from None
        raise
