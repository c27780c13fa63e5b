"""Runs a kernel on this rank's cores. Threads claim rows from a shared cursor, so a busy core holds nobody up."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from trainer_plugins.foundation.host_limits import thread_count
from trainer_plugins.foundation.pools import Pool

_ELEMENTS_PER_THREAD = 1 << 17  # with fewer, waking the thread costs more than it saves
_BATCH_ELEMENTS = 1 << 18  # cores that alternate in shorter runs defeat the prefetcher
_POLLS = 50_000  # about as long as a batch takes. Sleeping and being woken takes longer
_TAKEN, _FINISHED, _ROWS, _BATCH = range(4)  # the fields of a cursor


def kernel(*fastmath: str, keeps_gil: bool = False) -> Callable[..., Any]:
    """Compiles on first use and caches on disk. NaN and infinity keep their meaning.

    A loop of a few microseconds `keeps_gil`: once another thread has the lock, it may take 5 ms to give it back.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(nogil=not keeps_gil, error_model="numpy", fastmath={"contract", *fastmath})(function)
        with suppress(RuntimeError):  # no folder can be written, so each process compiles for itself
            compiled.enable_caching()
        return compiled

    return decorate


@intrinsic
def _fetch_add(_: Any, counters: Any, index: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = context.make_array(counters)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(first, [args[1]]), args[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), emit


@kernel()
def claim(cursor: Any, finished: range) -> range:
    """Reports the rows that this thread has `finished`, and takes its next. They are empty when none is left."""
    _fetch_add(cursor, _FINISHED, len(finished))
    first = _fetch_add(cursor, _TAKEN, cursor[_BATCH])
    return range(first, min(first + cursor[_BATCH], cursor[_ROWS]))


@kernel()
def _ends_soon(cursor: Any) -> bool:
    for _ in range(_POLLS):  # noqa: SIM110
        if _fetch_add(cursor, _FINISHED, 0) == cursor[_ROWS]:
            return True
    return False


@cache
def _pool(pid: int) -> tuple[Pool, int]:  # by process: threads do not survive a fork
    count = thread_count()
    return Pool(count, "trainer_plugins"), count


def run(function: Callable[..., None], rows: int, elements: int, *args: Any) -> None:
    """Calls `function(cursor, *args)` on as many threads as `elements` keep busy, this one among them."""
    pool, count = _pool(os.getpid())
    batches = max(elements // _BATCH_ELEMENTS, 4 * count)
    cursor = np.array([0, 0, rows, max(1, rows // batches)], np.int64)
    helpers = [pool.submit(function, cursor, *args) for _ in range(min(count, elements // _ELEMENTS_PER_THREAD) - 1)]
    try:
        function(cursor, *args)
    finally:
        if helpers and not _ends_soon(cursor):  # a helper that starts after the end finds no row, and touches nothing
            for helper in helpers:
                helper.result()
