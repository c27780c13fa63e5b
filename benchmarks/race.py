"""Time two contenders against each other, each in its own processes, in alternating turns.

Only two contenders live at once: at 500M parameters each holds 8 to 10 GB.
"""

import json
import os
import select
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.settings import Settings
from benchmarks.shapes import Shape

# Intel's OpenMP threads spin for 0.2 s after their work, which would take cores from the next turn.
PAUSE_SECONDS = 0.25
# A first reply may have to wait for DeepSpeed's compiler.
REPLY_SECONDS = 900
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Contender:
    workload: str
    """`module:Class`, under `benchmarks.contenders`."""
    options: dict[str, Any] = field(default_factory=dict)
    in_peer_environment: bool = False
    ranks: int = 1
    """Several ranks have one thread each, and are joined by gloo."""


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


def rank_environments(python: Path, ranks: int, threads: int) -> list[dict[str, str]]:
    """The variables of `paddle.distributed.launch`, which itself cannot give each rank a pipe."""
    if ranks == 1:
        return [environment(python, threads)]
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(ranks + 1)]
        master, *endpoints = (f"{LOOPBACK}:{server.getsockname()[1]}" for server in servers)
    return [
        {
            **environment(python, threads=1),
            "GLOO_SOCKET_IFNAME": "lo",
            "PADDLE_DISTRI_BACKEND": "gloo",
            "PADDLE_MASTER": master,
            "PADDLE_TRAINERS_NUM": str(ranks),
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_RANK_IN_NODE": str(rank),
            "PADDLE_CURRENT_ENDPOINT": endpoint,
        }
        for rank, endpoint in enumerate(endpoints)
    ]


@contextmanager
def started(contender: Contender, shapes: list[Shape], settings: Settings) -> Iterator[TakeTurn]:
    """Start a contender and wait until it is warm. It then computes only while it is asked for a turn."""
    python = settings.peers.absolute() / "bin/python" if contender.in_peer_environment else Path(sys.executable)
    log_path = settings.output / f"{contender.workload.replace(':', '.')}.log"
    with log_path.open("w") as log, ExitStack() as stack:
        processes = []
        for variables in rank_environments(python, contender.ranks, settings.threads):
            process = subprocess.Popen(
                [python, "-m", "benchmarks.worker", json.dumps([contender.workload, shapes, contender.options])],
                cwd=Path(__file__).parent.parent,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        def failure(what: str) -> RuntimeError:
            return RuntimeError(f"{contender.workload} {what}:\n{log_path.read_text()}")

        def replies() -> Iterator[Any]:
            """In the order of arrival, because a rank that has ended may leave the others waiting."""
            waiting = {process.stdout: process for process in processes}
            while waiting:
                if not (ready := select.select(list(waiting), [], [], REPLY_SECONDS)[0]):
                    raise failure(f"gave no reply in {REPLY_SECONDS} s")
                process = waiting.pop(ready[0])
                if not (line := process.stdout.readline()):
                    raise failure(f"ended with status {process.wait()}")
                yield json.loads(line)

        def take_turn() -> Turn:
            time.sleep(PAUSE_SECONDS)
            for process in processes:
                print(file=process.stdin, flush=True)
            turns = [Turn(**reply) for reply in replies()]
            return Turn(max(turn.seconds for turn in turns), sum(turn.cores for turn in turns))

        list(replies())
        yield take_turn


def race(ours: TakeTurn, theirs: TakeTurn, rounds: int) -> Race:
    result = Race([], [])
    order = [(ours, result.ours), (theirs, result.theirs)]
    for _ in range(rounds):
        for take_turn, turns in order:
            turns.append(take_turn())
        order.reverse()
    return result
