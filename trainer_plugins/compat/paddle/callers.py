"""Objects further up the call stack. A callback is not given its trainer, nor an optimizer its scaler."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from trainer_plugins.compat import names

_FRAMEWORKS = ("paddle", "paddlenlp", "paddleformers")
_PLUMBING = ("trainer_plugins.", *names.LAYER_MODULES)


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
    found = None
    for caller in _methods():
        if caller.owner is found.owner if found else matches(caller.owner):
            found = caller
    return found


def owners() -> list[object]:
    """The `self` of each calling method, the nearest first."""
    return [caller.owner for caller in _methods()]


def _methods() -> Iterator[Caller]:
    frame = inspect.currentframe()
    while frame is not None:
        # Reading a frame's variables would write them to the dict that its own `locals()` has returned.
        if frame.f_code.co_varnames[:1] == ("self",) and "locals" not in frame.f_code.co_names:
            yield Caller(frame.f_locals.get("self"), frame)
        frame = frame.f_back


def in_library(frame: FrameType) -> bool:
    """Whether it runs code of Paddle, of a trainer or of this package."""
    return in_framework(frame) or frame.f_globals.get("__name__", "").startswith("trainer_plugins.")


def in_framework(frame: FrameType) -> bool:
    """Whether it runs code of Paddle or of a trainer."""
    return is_framework(frame.f_globals.get("__name__", ""))


def is_framework(module: str) -> bool:
    return module.partition(".")[0] in _FRAMEWORKS


def _beyond_plumbing() -> FrameType:
    """The nearest frame that neither runs this package nor only passes a layer's attribute or parameters on."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return frame


def reader() -> FrameType:
    """The frame whose read of a layer's attribute has led here."""
    return _beyond_plumbing()


def is_for_user() -> bool:
    """Whether the code that has led here is neither Paddle's nor a trainer's."""
    return not in_framework(_beyond_plumbing())


def is_describing() -> bool:
    """Whether it is stock code that takes a weight but not its values."""
    frame = _beyond_plumbing()
    return frame.f_code.co_name in names.DESCRIBERS and in_framework(frame)


def is_layer_reading(identity: int) -> bool:
    """Whether the code that has led here is the `forward` of a layer that has the parameter with this `id`."""
    frame = _beyond_plumbing()
    if frame.f_code.co_name != names.FORWARD or "locals" in frame.f_code.co_names:
        return False
    return identity in map(id, dict.values(getattr(frame.f_locals.get("self"), "_parameters", {})))


def in_trainer(frame: FrameType) -> bool:
    """Whether it runs a method of the stock trainer."""
    return in_framework(frame) and frame.f_globals["__name__"].endswith(names.TRAINER_MODULE)


def is_stock_method(method: Callable[..., Any]) -> bool:
    """Whether a trainer's method is the stock one. Code that a subclass has put in its place must not be bypassed."""
    return method.__module__ in (name + names.TRAINER_MODULE for name in _FRAMEWORKS)


def in_training_loop(frame: FrameType) -> bool:
    """Whether it is the stock trainer's loop itself, which paddlenlp 2.8 and later keep in one method."""
    return frame.f_code.co_name == names.TRAINING_LOOP and in_framework(frame)


def outside(frame: FrameType | None) -> FrameType:
    """The nearest frame, from `frame` up, that does not run code of this package."""
    assert frame is not None
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("trainer_plugins."):
        frame = frame.f_back
    return frame
