"""The backward passes that are under way.

Paddle tells a hook nothing about the pass that calls it, and has no place from which a hook's error could be raised.
Every pass goes through one of two functions of `core.eager`, so the first hook of ours wraps those, for the rest of the
process: such hooks cannot be removed.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from paddle.base import core

from trainer_plugins.compat.native import py_layers
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import hook_errors, turns

_INPUTS, _CREATE_GRAPH = 1, 4  # their positions among the arguments of `run_partial_grad`
_CUT_OFF = "_trainer_plugins_cut_off"


@dataclass(eq=False)
class Pass:
    """One call of `backward`, with the further ones that reentrant recompute makes inside it."""

    is_running: bool = True


class _Thread(threading.local):
    current: Pass | None = None
    depth = 0  # of passes of either kind
    creates_graph = False
    inputs: list[Tensor] | None = None  # of a running `paddle.grad`
    at_end: tuple[Callable[[], None], ...] = ()
    at_start: Callable[[], None] | None = None


_thread = _Thread()


@cache
def watch() -> None:
    patches = Patches()
    patches.wrap(core.eager, "run_backward", _backward)
    patches.wrap(core.eager, "run_partial_grad", _grad)


def around_each(wrapper: Callable[..., Any], patches: Patches) -> None:
    """Each call of `backward` goes through `wrapper`, until the patches are undone."""
    patches.wrap(core.eager, "run_backward", wrapper)


def current() -> Pass | None:
    """This thread's. `paddle.grad` is none, since it adds to no parameter's gradient."""
    return _thread.current


def is_running() -> bool:
    """Whether this thread is in `backward` or in `paddle.grad`."""
    return _thread.depth > 0


def is_creating_graph() -> bool:
    """Whether the gradients that are being computed are themselves to be differentiated."""
    return _thread.creates_graph


def wants(param: Tensor) -> bool:
    """`paddle.grad` wants only the gradients of its inputs, and refuses any other from a `PyLayer`."""
    return _thread.inputs is None or any(one is param for one in _thread.inputs)


def keep_from_grad(param: Tensor, *, is_cut_off: bool) -> None:
    """If its latest graph does not lead to it, `paddle.grad` would take it for unused."""
    vars(param).update({_CUT_OFF: True}) if is_cut_off else vars(param).pop(_CUT_OFF, None)


def at_end(hook: Callable[[], None]) -> None:
    """Calls `hook` once, when a pass next ends well, even if that is one of reentrant recompute."""
    _thread.at_end += (hook,)


def at_start(hook: Callable[[], None] | None) -> None:
    """Calls `hook` before each pass of this thread that is not inside another, until None ends that."""
    _thread.at_start = hook


def set_aside() -> Callable[[], None]:
    """See Note [Waves]."""
    own = vars(_thread).copy()
    vars(_thread).clear()
    return partial(vars(_thread).update, own)


def _backward(original: Callable[..., Any], *args: Any) -> Any:
    outer = _thread.current
    if _thread.at_start and not _thread.depth:
        _thread.at_start()
    own = outer or Pass()
    try:
        _thread.current = own
        return turns.taking(_to_the_end, original, *args)
    finally:
        _thread.current, own.is_running = outer, outer is not None


def _grad(original: Callable[..., Any], *args: Any) -> Any:
    if cut_off := [one for one in args[_INPUTS] if _CUT_OFF in getattr(one, "__dict__", ())]:
        raise MemoryError(
            f"paddle.grad would need the whole gradient of {cut_off[0].name} on the device, which has no room for "
            "that. Use backward(), which sends it to the host an expert at a time."
        )
    py_layers.before_grad()
    before = _thread.creates_graph, _thread.inputs
    try:
        _thread.creates_graph, _thread.inputs = args[_CREATE_GRAPH], args[_INPUTS]
        return turns.taking(_to_the_end, original, *args)
    finally:
        _thread.creates_graph, _thread.inputs = before


def _to_the_end(original: Callable[..., Any], *args: Any) -> Any:
    depth = _thread.depth
    try:
        _thread.depth = depth + 1
        result = hook_errors.delivering(original, *args)
    finally:
        _thread.depth, hooks, _thread.at_end = depth, _thread.at_end, ()
    for hook in hooks:
        hook()
    return result
