"""A contender's process. For each line that it reads, it takes one turn and writes one line of JSON.

This runs in the peers' environment too, so it imports only the standard library.
"""

import json
import os
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Protocol, TextIO, runtime_checkable

from benchmarks.contenders import Workload

WARM_UP_STEPS = 2
TURN_SECONDS = 0.7
# Ranks have to take the same number of steps, so a loop's turn is counted and not clocked.
LOOP_TURN_STEPS = 3


@runtime_checkable
class Loop(Protocol):
    """A contender that, like a trainer, cannot be asked for one step. It is built as a `Workload` is."""

    def run(self, before_step: Callable[[], None]) -> None:
        """Take steps without end. All that happens from one call of `before_step` to the next is timed."""


def time_step(workload: Workload) -> tuple[float, float]:
    """Return one step's seconds on the clock, and on all cores together."""
    workload.refill()
    wall, cpu = time.perf_counter(), time.process_time()
    workload.step()
    return time.perf_counter() - wall, time.process_time() - cpu


def take_turn(workload: Workload) -> dict[str, float]:
    end = time.perf_counter() + TURN_SECONDS
    steps = [time_step(workload)]
    while time.perf_counter() < end:
        steps.append(time_step(workload))
    return medians(steps)


def medians(steps: list[tuple[float, float]]) -> dict[str, float]:
    return {
        "seconds": statistics.median(wall for wall, _ in steps),
        "cores": statistics.median(cpu / wall for wall, cpu in steps),
    }


def serve_workload(workload: Workload, replies: TextIO) -> None:
    for _ in range(WARM_UP_STEPS):
        time_step(workload)
    print(json.dumps("ready"), file=replies)
    for _ in sys.stdin:
        print(json.dumps(take_turn(workload)), file=replies)


def serve_loop(replies: TextIO) -> Iterator[None]:
    """Each `yield` lets the loop take one step."""
    for _ in range(WARM_UP_STEPS):
        yield
    print(json.dumps("ready"), file=replies)
    for _ in sys.stdin:
        steps = []
        for _ in range(LOOP_TURN_STEPS):
            wall, cpu = time.perf_counter(), time.process_time()
            yield
            steps.append((time.perf_counter() - wall, time.process_time() - cpu))
        print(json.dumps(medians(steps)), file=replies)
    sys.exit()


def main() -> None:
    # Libraries print, some from C++. Their output goes to the log, and only replies go down the pipe.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    name, shapes, options = json.loads(sys.argv[1])
    workload = pkgutil.resolve_name(f"benchmarks.contenders.{name}")([tuple(shape) for shape in shapes], **options)
    if isinstance(workload, Loop):
        workload.run(serve_loop(replies).__next__)
    else:
        serve_workload(workload, replies)


if __name__ == "__main__":
    main()
