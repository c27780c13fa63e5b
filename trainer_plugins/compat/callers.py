"""Objects further up the call stack. A callback is not given its trainer, nor an optimizer its scaler."""

import inspect
from collections.abc import Callable
from typing import Any


def find(matches: Callable[[Any], bool]) -> Any:
    """The nearest `self` of a calling method that matches, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and matches(owner := frame.f_locals.get("self")):
            return owner
        frame = frame.f_back
    return None
