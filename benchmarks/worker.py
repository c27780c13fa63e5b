"""A contender's process. For each line that it reads, it takes one turn and writes one line of JSON.

This runs in the peers' environment too, so it imports only the standard library.
"""

import json
import os
import pkgutil
import statistics
import sys
import time

from benchmarks.contenders import Workload

WARM_UP_STEPS = 2
TURN_SECONDS = 0.7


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
    return {
        "seconds": statistics.median(wall for wall, _ in steps),
        "cores": statistics.median(cpu / wall for wall, cpu in steps),
    }


def main() -> None:
    # Libraries print, some from C++. Their output goes to the log, and only replies go down the pipe.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    name, shapes, options = json.loads(sys.argv[1])
    workload = pkgutil.resolve_name(f"benchmarks.contenders.{name}")([tuple(shape) for shape in shapes], **options)
    for _ in range(WARM_UP_STEPS):
        time_step(workload)
    print(json.dumps("ready"), file=replies)
    for _ in sys.stdin:
        print(json.dumps(take_turn(workload)), file=replies)


if __name__ == "__main__":
    main()
