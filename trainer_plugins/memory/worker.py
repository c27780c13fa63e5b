"""A thread for host work that must not hold up the launching of kernels."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from trainer_plugins.foundation.pools import Pool

_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Worker:
    """Jobs run in order. They launch no kernel, and hold no device memory."""

    def __init__(self) -> None:
        self._thread = Pool(1, "trainer_plugins_worker")
        # Started in a pass and struck by Ctrl-C, it could get a second thread, and the jobs would lose their order.
        self._thread.submit(int)
        self._jobs: deque[Future[None]] = deque()
        _workers.add(self)

    def submit(self, job: Callable[[], None]) -> Future[None]:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        self._jobs.append(self._thread.submit(job))
        return self._jobs[-1]

    def finish(self) -> None:
        """Waits for all the jobs, and raises what they have raised."""
        while self._jobs:
            self._jobs.popleft().result()


def _wait_for_all() -> None:
    """A child has no such threads, and would wait for their jobs for ever."""
    for worker in list(_workers):
        for job in list(worker._jobs):
            job.exception()


os.register_at_fork(before=_wait_for_all)
