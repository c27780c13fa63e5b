"""Has a trainer build a model with no memory behind it, in a process of its own that is watched and can be ended."""

import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer_plugins.commands import limits
from trainer_plugins.commands.configs import Config

_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from trainer_plugins.commands.model_survey import main; main(*sys.argv[2:])"
)
_NO_CARD_OR_HUB = {"CUDA_VISIBLE_DEVICES": "", "CUSTOM_DEVICE_ROOT": "", "HF_HUB_OFFLINE": "1"}
_POLL_SECONDS = 0.02


class Unbuilt(Exception):
    """It says why."""


def survey(package: str, config: Config) -> dict[str, Any]:
    """What `model_survey.py` finds. It runs in an empty folder, so that it imports nothing from the model's."""
    with tempfile.TemporaryDirectory() as folder:
        given, answer = Path(folder, "config.json"), Path(folder, "answer.json")
        given.write_text(json.dumps({name: one for name, one in config.items() if name != "quantization_config"}))
        command = [sys.executable, "-c", _PROGRAM, str(Path(__file__).parents[2]), package, str(given), str(answer)]
        silent = subprocess.DEVNULL
        with subprocess.Popen(
            command, cwd=folder, env=os.environ | _NO_CARD_OR_HUB, stdin=silent, stdout=silent, stderr=silent
        ) as process:
            try:
                _watch(process)
            finally:
                process.kill()
        if process.returncode or not answer.exists():
            raise Unbuilt(f"its process ended with status {process.returncode}")
        found = json.loads(answer.read_bytes())
    if "error" in found:
        raise Unbuilt(" ".join(found["error"].split())[:200])
    return found


def _watch(process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + limits.BUILDING_SECONDS
    while process.poll() is None:
        if time.monotonic() > deadline:
            raise Unbuilt(f"it takes more than {limits.BUILDING_SECONDS} s")
        with suppress(OSError):  # it has just ended
            if int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE > limits.BUILDING_BYTES:
                raise Unbuilt(f"it takes more than {limits.BUILDING_BYTES >> 20} MiB")
        time.sleep(_POLL_SECONDS)
