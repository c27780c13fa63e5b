"""A thread for host work that must not hold up the launching of kernels."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from trainer_plugins.foundation.pools import Pool

_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()
_MOST_ASIDE = 4  # at once: one for each lane whose update is split


class Worker:
    """Jobs run in order. They launch no kernel, and hold no device memory."""

    def __init__(self) -> None:
        self._thread = Pool(1, "trainer_plugins_worker")
        # Started in a pass and struck by Ctrl-C, it could get a second thread, and the jobs would lose their order.
        self._latest: Future[None] = self._thread.submit(lambda: None)
        self._jobs: deque[Future[None]] = deque()
        self._threads_aside = Pool(_MOST_ASIDE, "trainer_plugins_worker_aside")
        self._jobs_aside: deque[Future[None]] = deque()
        _workers.add(self)

    def submit(self, job: Callable[[], None]) -> Future[None]:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        self._latest = self._thread.submit(job)
        self._jobs.append(self._latest)
        return self._latest

    def submit_aside(self, job: Callable[[], None]) -> None:
        """For a long job that is not urgent. It lets the queue go first, and then runs beside whatever joins that."""
        self._jobs_aside.append(self._threads_aside.submit(self._after_queue, self._latest, job))

    def finish_queue(self) -> None:
        """Like `finish`, but the jobs aside go on."""
        _finish(self._jobs)

    def finish(self) -> None:
        """Waits for all the jobs, and raises what they have raised."""
        _finish(self._jobs)
        _finish(self._jobs_aside)

    def _after_queue(self, ahead: Future[None], job: Callable[[], None]) -> None:
        ahead.exception()
        self._latest.exception()  # what has been queued meanwhile
        job()


def _finish(jobs: deque[Future[None]]) -> None:
    while jobs:
        jobs[0].exception()  # if Ctrl-C ends this wait, the job is still listed for the next
        jobs.popleft().result()


def _wait_for_all() -> None:
    """A child has no such threads, and would wait for their jobs for ever."""
    for worker in list(_workers):
        for job in [*worker._jobs, *worker._jobs_aside]:
            job.exception()


os.register_at_fork(before=_wait_for_all)
