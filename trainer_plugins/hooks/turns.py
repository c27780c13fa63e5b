"""Lets one thread at a time use a model whose tensors come and go.

Note [Taking turns]
A second thread may evaluate the model or read its weights while the first trains it. Each would evict what the other
is using, and Paddle has one pair of saved-tensor hooks for the whole process. So a forward pass, a backward pass, a
step and each touch of a streamed tensor hold one lock, from their first instruction to their last.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_LOOK_SECONDS, _LOOKS = 1.0, 10
_WAITING_MODULES = ("threading", "queue", "concurrent", "multiprocessing")

_lock = threading.RLock()
_holder: int | None = None


def taking(action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls `action` when it is this thread's turn."""
    global _holder
    own = threading.get_ident()
    if _holder == own:
        return action(*args, **kwargs)
    if _holder is not None:
        _wait()
    with _lock:
        try:
            _holder = own
            return action(*args, **kwargs)
        finally:
            _holder = None


def unless_taken(action: Callable[[], T]) -> T | None:
    """Calls `action`, unless it is another thread's turn. It never waits."""
    if not _lock.acquire(blocking=False):
        return None
    try:
        return taking(action)
    finally:
        _lock.release()


def is_mine() -> bool:
    return _holder == threading.get_ident()


def _wait() -> None:
    """A layer that hands work on the model to other threads, and waits for them, would wait for ever."""
    idle_looks = 0
    while not _lock.acquire(timeout=_LOOK_SECONDS):
        idle_looks = idle_looks + 1 if _holder_waits_for_a_thread() else 0
        if idle_looks == _LOOKS:
            raise RuntimeError(
                "This thread needs the model while another is inside one of its passes, and waits there. With "
                "offloaded or sharded tensors, a pass cannot be spread over threads: call the layers from one."
            )
    _lock.release()


def _holder_waits_for_a_thread() -> bool:
    frame, packages = sys._current_frames().get(_holder or 0), []
    while frame is not None:
        packages.append(frame.f_globals.get("__name__", "").partition(".")[0])
        if packages[-1] not in _WAITING_MODULES:
            break
        frame = frame.f_back
    return len(packages) > 1 and packages[-1] != "trainer_plugins"


def _free_in_child() -> None:
    global _lock, _holder
    if not is_mine():
        _lock, _holder = threading.RLock(), None


os.register_at_fork(after_in_child=_free_in_child)
