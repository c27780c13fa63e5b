"""Objects further up the call stack. A callback is not given its trainer, nor an optimizer its scaler."""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple


class Caller(NamedTuple):
    owner: Any
    frame: FrameType  # the outermost of its methods

    def is_running(self) -> bool:
        """Whether that method has yet to return or raise. This costs nothing, and holds on any thread."""
        try:
            self.frame.clear()
        except RuntimeError:  # Python refuses to clear a running frame
            return True
        return False


def find(matches: Callable[[Any], bool]) -> Caller | None:
    """The nearest `self` of a calling method that matches."""
    frame, found = inspect.currentframe(), None
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if owner is found.owner if found else matches(owner):
                found = Caller(owner, frame)
        frame = frame.f_back
    return found
