"""Paddle's switches for gradients and mixed precision, without the Python of its context managers."""

from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

from paddle.base import core, framework

P = ParamSpec("P")
T = TypeVar("T")

has_gradients: Callable[[], bool]
set_gradients: Callable[[bool], None]
if hasattr(core, "_set_has_grad"):
    has_gradients, set_gradients = core._has_grad, core._set_has_grad
else:  # Paddle 2
    has_gradients = partial(getattr, framework._dygraph_tracer(), "_has_grad")
    set_gradients = partial(setattr, framework._dygraph_tracer(), "_has_grad")


def without_casts(operator: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Inside the user's `auto_cast`, an operator of ours would work on a converted copy."""
    tracer = framework._dygraph_tracer()
    level = tracer._amp_level
    try:
        tracer._amp_level = core.AmpLevel.O0
        return operator(*args, **kwargs)
    finally:
        tracer._amp_level = level
