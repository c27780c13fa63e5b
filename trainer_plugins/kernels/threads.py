"""Runs a kernel on this rank's cores. Threads claim rows from a shared cursor, so a busy core holds nobody up."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

_ELEMENTS_PER_THREAD = 1 << 17  # with fewer, waking the thread costs more than it saves


def kernel(*fastmath: str) -> Callable[..., Any]:
    """Compiles on first use, caches on disk and releases the GIL. NaN and infinity keep their meaning."""
    return numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", *fastmath})


@intrinsic
def claim(_: Any, cursor: Any) -> Any:
    """The next row that no thread has taken."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        counter = context.make_array(cursor)(context, builder, args[0]).data
        return builder.atomic_rmw("add", counter, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(cursor), emit


def thread_count() -> int:
    """The cores that the process may run on, shared among the ranks of this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks())


def local_ranks() -> int:
    return int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))


@cache
def _pool(pid: int) -> tuple[ThreadPoolExecutor, int]:  # by process: threads do not survive a fork
    count = thread_count()
    return ThreadPoolExecutor(count, "trainer_plugins"), count


def run(function: Callable[..., None], elements: int, *args: Any) -> None:
    """Calls `function(cursor, *args)` on as many threads as `elements` keep busy, this one among them."""
    pool, count = _pool(os.getpid())
    cursor = np.zeros(1, np.int64)
    helpers = [pool.submit(function, cursor, *args) for _ in range(min(count, elements // _ELEMENTS_PER_THREAD) - 1)]
    try:
        function(cursor, *args)
    finally:
        for helper in helpers:
            helper.result()
