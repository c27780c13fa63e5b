"""Calls a function in a new process that has the emulated accelerator of the tests."""

import json
import os
import pkgutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests import emulated_device as emu

TIME_LIMIT_SECONDS = 1800


def call(function: str, log: Path, cap: int | None = None, ranks: int = 1, **arguments: Any) -> Any:
    """`function` is `module:name`, under `benchmarks.contenders`. Its arguments and rank 0's result pass as JSON."""
    with tempfile.NamedTemporaryFile("r") as result:
        argv = ["-m", __name__, function, json.dumps(arguments), result.name]
        ended = emu.run_ranks(ranks, argv, TIME_LIMIT_SECONDS, cap)
        log.write_text("".join(rank.stdout + rank.stderr for rank in ended))
        if failed := [rank for rank in ended if rank.returncode]:
            raise RuntimeError(f"{function} ended with status {failed[0].returncode}:\n{failed[0].stderr[-5000:]}")
        return json.load(result)


if __name__ == "__main__":
    name, given, path = sys.argv[1:]
    answer = pkgutil.resolve_name(f"benchmarks.contenders.{name}")(**json.loads(given))
    if os.environ["PADDLE_TRAINER_ID"] == "0":
        Path(path).write_text(json.dumps(answer))
