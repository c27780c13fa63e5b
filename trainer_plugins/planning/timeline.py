"""What worked when during one step, as plain data and as a Chrome trace."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

FORWARD, BACKWARD, STEP, BETWEEN = PHASES = ("forward", "backward", "step", "between steps")
# The names of spans that a change of flags makes longer or shorter.
WEIGHTS, ACTIVATIONS, STATE = "weights", "activations", "state"


class Row(Enum):
    COMPUTE = "compute"
    UPLOADS = "uploads"
    DOWNLOADS = "downloads"
    UPDATE = "update"  # the host's kernels: sums, norms and the optimizer
    DISK = "disk"
    PHASE = "phase"  # that the card has come to
    CARD_WAITS = "card waits"  # with kernels queued behind a copy
    PYTHON_WAITS = "Python waits"  # the thread that launches kernels does something else
    UNSEEN = "unseen"  # the rows of the card and the link are a guess here


class Span(NamedTuple):
    row: Row
    name: str
    start: float  # in seconds since the step began
    end: float


@dataclass(frozen=True)
class Timeline:
    seconds: float
    spans: list[Span]

    def row(self, row: Row) -> list[Span]:
        """In order, and inside the step. Where those of several threads overlap, the earlier one has that time."""
        found, reached = [], 0.0
        for span in sorted((span for span in self.spans if span.row is row), key=lambda span: span.start):
            start, end = max(span.start, reached), min(span.end, self.seconds)
            if start < end:
                found.append(span._replace(start=start, end=end))
                reached = end
        return found

    def chrome_trace(self, title: str) -> dict[str, object]:
        """For JSON. Each row is a thread of one process, and times are in whole microseconds."""
        events: list[dict[str, object]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}]
        for number, row in enumerate(Row, start=1):
            place = {"pid": 1, "tid": number + 1}  # Perfetto takes a thread with the process's number for its main one
            events.append({"ph": "M", **place, "name": "thread_name", "args": {"name": row.value}})
            events.append({"ph": "M", **place, "name": "thread_sort_index", "args": {"sort_index": number}})
            for name, start, end in _in_microseconds(self.row(row)):
                events.append({"ph": "X", **place, "cat": row.value, "name": name, "ts": start, "dur": end - start})
        return {"displayTimeUnit": "ms", "traceEvents": events}


def _in_microseconds(spans: Iterable[Span]) -> list[tuple[str, int, int]]:
    return [(span.name, round(span.start * 1e6), round(span.end * 1e6)) for span in spans]
