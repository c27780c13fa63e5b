"""Pools of threads. Every thread of this package is in one, so that it works on its rank's device.

The current device belongs to the thread, and a new thread has device 0. If it then asks about an event, or only happens
to collect a tensor as garbage, CUDA gives the process a context on card 0: some hundred megabytes for each rank, on a
card that is another rank's. Other runtimes fail the call. So before each job, a thread selects the submitter's device.
"""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
Select = Callable[[], None]

# `compat/paddle/devices.py` adds the one entry, which gives the way to select what is now the current device.
# The kernels use pools too, and know no Paddle. A forked child must leave the device alone.
selectors: list[Callable[[], Select]] = []
os.register_at_fork(after_in_child=selectors.clear)


# Ctrl-C can strike after an executor has started a thread and before it has noted it. Python would then wait for that
# thread at exit, for ever. So every pool is told to stop first.
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def _stop_all() -> None:
    for pool in list(_pools):
        pool.shutdown(wait=False)


threading._register_atexit(_stop_all)  # type: ignore[attr-defined]


class Pool(ThreadPoolExecutor):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _pools.add(self)

    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        selections = [selector() for selector in selectors]
        return super().submit(_run, selections, job, args, kwargs)


def _run(selections: list[Select], job: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    for select in selections:
        select()
    return job(*args, **kwargs)
