"""Time two contenders against each other, each in its own process, in alternating turns.

Only two processes live at once: at 500M parameters each holds 8 to 10 GB.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.settings import Settings
from benchmarks.shapes import Shape

# Intel's OpenMP threads spin for 0.2 s after their work, which would take cores from the next turn.
PAUSE_SECONDS = 0.25


@dataclass(frozen=True)
class Contender:
    workload: str
    """`module:Class`, under `benchmarks.contenders`."""
    options: dict[str, Any] = field(default_factory=dict)
    in_peer_environment: bool = False


@dataclass(frozen=True)
class Turn:
    seconds: float
    cores: float


@dataclass(frozen=True)
class Race:
    ours: list[Turn]
    theirs: list[Turn]

    @property
    def ratios(self) -> list[float]:
        """Our speed over theirs, round by round. Neighbouring turns see the same machine, so drift cancels."""
        return [theirs.seconds / ours.seconds for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


TakeTurn = Callable[[], Turn]


def environment(python: Path, threads: int) -> dict[str, str]:
    return {
        **os.environ,
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "DS_ACCELERATOR": "cpu",
        "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch, which NumPy asks for by itself
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed looks for ninja here
    }


@contextmanager
def started(contender: Contender, shapes: list[Shape], settings: Settings) -> Iterator[TakeTurn]:
    """Start a contender and wait until it is warm. It then computes only while it is asked for a turn."""
    python = settings.peers.absolute() / "bin/python" if contender.in_peer_environment else Path(sys.executable)
    log_path = settings.output / f"{contender.workload.replace(':', '.')}.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            [python, "-m", "benchmarks.worker", json.dumps([contender.workload, shapes, contender.options])],
            cwd=Path(__file__).parent.parent,
            env=environment(python, settings.threads),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):

        def reply() -> Any:
            if line := process.stdout.readline():
                return json.loads(line)
            raise RuntimeError(f"{contender.workload} ended with status {process.wait()}:\n{log_path.read_text()}")

        def take_turn() -> Turn:
            time.sleep(PAUSE_SECONDS)
            print(file=process.stdin, flush=True)
            return Turn(**reply())

        try:
            reply()
            yield take_turn
        finally:
            process.kill()


def race(ours: TakeTurn, theirs: TakeTurn, rounds: int) -> Race:
    result = Race([], [])
    order = [(ours, result.ours), (theirs, result.theirs)]
    for _ in range(rounds):
        for take_turn, turns in order:
            turns.append(take_turn())
        order.reverse()
    return result
