"""Runs a Python program on several ranks of this machine, on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import IO

from .compiler import REPOSITORY
from .variables import environment

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5  # after one rank fails, the others get this long to report an error of their own


def run_ranks(
    n: int,
    argv: Sequence[str | os.PathLike[str]],
    timeout: float,
    cap: int | None = None,
    lazy: int = 0,
    device: str = "npu",
    *,
    link: float = 0,
    guard: bool = False,
    capture_output: bool = True,
    start: Callable[..., subprocess.Popen[bytes]] = subprocess.Popen,
) -> list[subprocess.CompletedProcess[str]]:
    """Runs `python *argv` on `n` ranks, and returns their results in rank order.

    With `device="cpu"` the ranks use gloo and do not see the emulated device. Ranks are killed after `timeout`
    seconds, or soon after another has failed. They then have the return code -9, and their stderr says why.
    `start` makes each process.
    """
    if n < 1:
        raise ValueError(f"The number of ranks must be at least 1, not {n}.")
    command = [sys.executable, *map(str, argv)]
    shared = _backend_variables(n, cap, lazy, link, guard, device)
    with ExitStack() as stack:
        shared["EMU_CCL_DIR"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="emulated-ranks-"))

        def output_file() -> IO[str] | None:
            # A file, because a pipe that nobody reads would fill up and stop the rank.
            return stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) if capture_output else None

        outputs = [(output_file(), output_file()) for _ in range(n)]
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for variables, (stdout, stderr) in zip(_rank_variables(n), outputs, strict=True):
                processes.append(start(command, env=shared | variables, stdout=stdout, stderr=stderr))
            reason = _supervise(processes, timeout)
        finally:
            killed = _kill_running(processes)
        for rank in killed:
            print(f"Rank {rank} was killed: {reason}.", file=outputs[rank][1] or sys.stderr)
        return [
            subprocess.CompletedProcess(command, process.returncode, _contents(stdout), _contents(stderr))
            for process, (stdout, stderr) in zip(processes, outputs, strict=True)
        ]


def child_variables() -> dict[str, str]:
    """Returns this process's environment, with the repository importable so that a child can read the counters."""
    search_path = filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}


def _backend_variables(n: int, cap: int | None, lazy: int, link: float, guard: bool, device: str) -> dict[str, str]:
    if device == "npu":
        backend = {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": "npu"}
        backend |= environment(cap, lazy, n, link, guard)
    elif device == "cpu":
        backend = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "CUSTOM_DEVICE_ROOT": ""}
    else:
        raise ValueError(f'The device is "npu" or "cpu", not {device!r}.')
    return child_variables() | backend | {"PYTHONUNBUFFERED": "1"}  # a killed rank loses what it has buffered


def _rank_variables(n: int) -> list[dict[str, str]]:
    master, *endpoints = _free_endpoints(n + 1)
    return [
        {
            "PADDLE_MASTER": master,
            "PADDLE_TRAINERS_NUM": str(n),
            "PADDLE_LOCAL_SIZE": str(n),
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_RANK_IN_NODE": str(rank),
            "PADDLE_CURRENT_ENDPOINT": endpoint,
            "FLAGS_selected_npus": str(rank),
        }
        for rank, endpoint in enumerate(endpoints)
    ]


def _free_endpoints(count: int) -> list[str]:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return [f"{_HOST}:{server.getsockname()[1]}" for server in servers]


def _supervise(processes: list[subprocess.Popen[bytes]], timeout: float) -> str:
    """Waits until all ranks have ended or the rest must be killed, and returns the reason for killing them."""
    deadline = time.monotonic() + timeout
    reason = f"it ran past the time limit of {timeout:g} s"
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        if None not in codes:
            break
        failed = [rank for rank, code in enumerate(codes) if code]
        if failed and time.monotonic() + _GRACE_SECONDS < deadline:
            deadline = time.monotonic() + _GRACE_SECONDS
            reason = f"rank {failed[0]} failed"
        time.sleep(_POLL_SECONDS)
    return reason


def _kill_running(processes: list[subprocess.Popen[bytes]]) -> list[int]:
    running = [rank for rank, process in enumerate(processes) if process.poll() is None]
    for rank in running:
        processes[rank].kill()
    for rank in running:
        processes[rank].wait()
    return running


def _contents(file: IO[str] | None) -> str | None:
    if file is None:
        return None
    file.seek(0)
    return file.read()
