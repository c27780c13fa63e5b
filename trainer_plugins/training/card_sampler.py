"""Finds out when the card and the link work, by asking them every millisecond from a thread of its own.

Events that carry a time exist only under CUDA, and even they would not tell a card that works from one that has run out
of kernels. Every device can say whether a stream is empty and whether an event has passed. So the launching thread puts
marks into the streams, each with what follows it, and the sampler notes which of them each stream has reached.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from trainer_plugins.compat.paddle import streams
from trainer_plugins.compat.paddle.streams import Mark
from trainer_plugins.foundation.pools import Pool
from trainer_plugins.planning.timeline import FORWARD, Row, Span

_PERIOD_SECONDS = 1e-3
_LONG_GAP_SECONDS = 0.02  # four times as long as a thread may keep the interpreter lock while it runs Python


class Point(NamedTuple):
    """In the stream of kernels."""

    mark: Mark | None
    phase: str
    awaits_copy: bool  # until the next point


@dataclass(eq=False)
class Copy:
    name: str
    after: Mark  # it cannot begin before that
    end: Mark | None = None  # None while it is being launched


class CardSampler:
    def __init__(self, origin: float, goes_on: Callable[[], bool]) -> None:
        """It also ends when `goes_on` says so: no event tells of an exception, and Python joins the thread at exit."""
        self.points: deque[Point] = deque()
        self.copies: dict[Row, deque[Copy]] = {Row.UPLOADS: deque(), Row.DOWNLOADS: deque()}
        self._origin, self._goes_on, self._stream = origin, goes_on, streams.compute_stream()
        self._point, self._passed = Point(None, FORWARD, False), dict.fromkeys((Row.COMPUTE, *self.copies), 0)
        self._spans: list[Span] = []
        self._open: dict[Row, tuple[tuple[str, int], float]] = {}  # what each row does, and since when
        self._stop, self._pool = threading.Event(), Pool(1, "trainer_plugins_sampler")
        self.job = self._pool.submit(self._sample)

    def finish(self) -> list[Span]:
        """It does not wait for the device. It raises what the device has raised when it was asked."""
        self._stop.set()
        self._pool.shutdown()
        self.job.result()
        return self._spans

    def _sample(self) -> None:
        then = 0.0
        self._show(self._look(), then)
        while not self._stop.wait(_PERIOD_SECONDS) and self._goes_on():
            copied, now = self._copied(), perf_counter() - self._origin
            found = self._look()
            if now - then < _LONG_GAP_SECONDS:
                self._show(found, (then + now) / 2)
            else:
                # `to_tensor` and `set_value` keep the interpreter lock until the card has caught up. So it has been at
                # work until now, unless it had copies to wait for.
                self._show(found, now)
                if self._copied() > copied + 1:
                    self._spans.append(Span(Row.UNSEEN, "another thread kept the interpreter lock", then, now))
            then = now
        self._show({}, perf_counter() - self._origin)

    def _copied(self) -> int:
        return sum(self._passed[row] for row in self.copies)

    def _look(self) -> dict[Row, tuple[str, int]]:
        """What each row that works is doing, with a number that tells one such piece of work from the next."""
        while self.points and _has_passed(self.points[0].mark):
            self._point = self.points.popleft()
            self._passed[Row.COMPUTE] += 1
        found = {Row.PHASE: (self._point.phase, 0)}
        if not self._stream.query():
            row, name = (Row.CARD_WAITS, "copy") if self._point.awaits_copy else (Row.COMPUTE, self._point.phase)
            found[row] = name, self._passed[Row.COMPUTE]
        for row, copies in self.copies.items():
            while copies and _has_passed(copies[0].end):
                copies.popleft()
                self._passed[row] += 1
            if copies and _has_passed(copies[0].after):
                found[row] = copies[0].name, self._passed[row]
        return found

    def _show(self, found: dict[Row, tuple[str, int]], time: float) -> None:
        for row, (work, since) in list(self._open.items()):
            if found.get(row) != work:
                self._spans.append(Span(row, work[0], since, time))
                del self._open[row]
        for row, work in found.items():
            self._open.setdefault(row, (work, time))


def _has_passed(mark: Mark | None) -> bool:
    return mark is not None and bool(mark.event.query())
