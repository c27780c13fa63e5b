"""Calls a function in a new process that has the emulated accelerator of the tests."""

import json
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests import emulated_device as emu

TIME_LIMIT_SECONDS = 1800


def call(function: str, log: Path, cap: int | None = None, **arguments: Any) -> Any:
    """`function` is `module:name`, under `benchmarks.contenders`. Its arguments and result pass as JSON."""
    with log.open("w") as output, tempfile.NamedTemporaryFile("r") as result:
        status = subprocess.run(
            [sys.executable, "-m", __name__, function, json.dumps(arguments), result.name],
            cwd=emu.compiler.REPOSITORY,
            env=emu.ranks.child_variables() | emu.environment(cap),
            stdout=output,
            stderr=output,
            timeout=TIME_LIMIT_SECONDS,
        ).returncode
        if status:
            raise RuntimeError(f"{function} ended with status {status}:\n{log.read_text()[-5000:]}")
        return json.load(result)


if __name__ == "__main__":
    name, given, path = sys.argv[1:]
    Path(path).write_text(json.dumps(pkgutil.resolve_name(f"benchmarks.contenders.{name}")(**json.loads(given))))
