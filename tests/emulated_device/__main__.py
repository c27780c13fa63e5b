"""Runs a Python script on the emulated accelerator."""

import argparse
import math
import os
import re
import signal
import sys

from .ranks import child_variables, run_ranks
from .variables import LAZY_MODES, environment

_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([A-Za-z]*)", text)
    if not match or match[2] not in _UNITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write one like 1.25GiB, 500MB or 4096.")
    return int(float(match[1]) * _UNITS[match[2]])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.emulated_device", description=__doc__)
    parser.add_argument("--cap", type=parse_size, help="the memory of each device, such as 1.25GiB (default: 8GiB)")
    parser.add_argument(
        "--lazy", type=int, choices=LAZY_MODES, default=0, help="hold copies back: 1 on side streams, 2 on all"
    )
    parser.add_argument("--link", type=parse_size, default=0, help="what the link moves a second, such as 2GB")
    parser.add_argument("--guard", action="store_true", help="kill the script if the host touches device memory")
    parser.add_argument("--ranks", type=int, default=1, help="the number of processes, each with its own device")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed to the script")
    options = parser.parse_args()
    if options.ranks < 1:
        parser.error("--ranks must be at least 1")

    argv = [options.script, *options.args]
    if options.ranks == 1:
        variables = child_variables() | environment(options.cap, options.lazy, link=options.link, guard=options.guard)
        os.execve(sys.executable, [sys.executable, *argv], variables)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # an orderly exit takes the ranks along
    results = run_ranks(
        options.ranks,
        argv,
        math.inf,
        options.cap,
        options.lazy,
        link=options.link,
        guard=options.guard,
        capture_output=False,
    )
    return int(any(result.returncode for result in results))


if __name__ == "__main__":
    sys.exit(main())
