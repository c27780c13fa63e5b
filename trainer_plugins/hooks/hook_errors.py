"""Brings the errors of our hooks to the code that started the pass.

Note [Errors in hooks]
Paddle's C++ calls our hooks, and does not pass their exceptions on. It drops that of a hook with no result, such as the
one after a gradient has been added, and the pass goes on with a gradient missing. It turns that of any other hook into
an `OSError`, and leaves gradients switched off. Python itself drops what a finalizer raises. Ctrl-C can strike in each
of these, even before the first line of a `try`.

So every pass runs inside `delivering`, and:
1. A hook's error is noted for its thread. A hook with no result is called through ctypes, which reports even an error
   at its first instruction to `sys.unraisablehook`, as Python does for a finalizer.
2. The next hook of ours raises the noted error again, which ends the pass early.
3. `delivering` restores the gradient mode and raises the noted error, whether the pass has ended early or not.
"""

import ctypes
import re
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

from trainer_plugins.compat.paddle import modes

P = ParamSpec("P")
T = TypeVar("T")

_WithoutResult = ctypes.PYFUNCTYPE(None)
_URGENT = {kind.__name__: kind for kind in (KeyboardInterrupt, SystemExit, MemoryError)}
_IN_PADDLES_WORDS = re.compile(rf"\(External\) ({'|'.join(_URGENT)}):")


class _Thread(threading.local):
    errors: list[BaseException] | None = None  # a list while `delivering` runs


_thread = _Thread()


def noting(hook: Callable[P, T]) -> Callable[P, T]:
    """For a hook whose result Paddle takes: one on a tensor's gradient, or on saved tensors."""

    def call(*args: "P.args", **kwargs: "P.kwargs") -> T:  # quoted, or Python would evaluate them for each hook
        try:
            if _thread.errors:
                raise _thread.errors[0]
            return hook(*args, **kwargs)
        except BaseException as error:
            if _thread.errors is not None:
                _thread.errors.append(error)
            raise

    return call


def of_method(method: Callable[..., None], *, has_result: bool) -> Callable[[int], Callable[..., None]]:
    """Makes, for each number, a hook that calls `method(number, ...)` with gradients off.

    The method is held weakly: Python cannot collect a cycle that passes through Paddle's hooks. Without `has_result`,
    the hook is of the kind whose failure Paddle would not notice.
    """
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    def call(number: int, *args: object) -> None:
        errors, had_gradients = _thread.errors, modes.has_gradients()
        try:
            if errors:
                raise errors[0]
            if (found := owner()) is not None:
                modes.set_gradients(False)
                function(found, number, *args)
        except BaseException as error:
            if errors is not None:
                errors.append(error)
            raise
        finally:
            modes.set_gradients(had_gradients)

    return lambda number: partial(call, number) if has_result else _WithoutResult(partial(call, number))


def delivering(original: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls `original`, in which hooks of ours may run. See Note [Errors in hooks]."""
    if type(sys.unraisablehook) is not _Catcher:
        sys.unraisablehook = _Catcher(sys.unraisablehook)
    outer, had_gradients = _thread.errors, modes.has_gradients()
    errors = [] if outer is None else outer
    try:
        _thread.errors = errors
        result = original(*args, **kwargs)
        if errors:
            raise errors[0]
        return result
    except BaseException as error:
        modes.set_gradients(had_gradients)
        first = errors[0] if errors else _struck_at_the_start(error)
        errors.clear()
        if first is error:
            raise
        raise first from first.__cause__
    finally:
        _thread.errors = outer


def _struck_at_the_start(error: BaseException) -> BaseException:
    """Of a signal that strikes before `noting` has entered its `try`, only the name in Paddle's message is left."""
    found = isinstance(error, OSError) and _IN_PADDLES_WORDS.search(str(error))
    return _URGENT[found[1]]() if found else error


class _Catcher:
    """Stands in `sys.unraisablehook`. What does not concern a pass goes on to the hook that stood there before."""

    def __init__(self, earlier: Callable[[Any], object]) -> None:
        self._earlier = earlier

    def __call__(self, unraisable: Any) -> None:
        error, trace = unraisable.exc_value, unraisable.exc_traceback
        is_of_a_hook = trace is not None and trace.tb_frame.f_globals is globals()
        if _thread.errors is not None and (is_of_a_hook or isinstance(error, tuple(_URGENT.values()))):
            _thread.errors.append(error)
        else:
            self._earlier(unraisable)
