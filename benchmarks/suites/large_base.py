"""LoRA on files of twice the RAM that the process may use. It needs 5 GiB of disk, and makes a control group."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.contenders import base_in_files, emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

LAYERS, RAM_BYTES = 49, 2 << 30
CGROUPS = Path("/sys/fs/cgroup")


@contextmanager
def limited_group(size: int) -> Iterator[Path]:
    """Below this process's own. The limit counts the system's cache of files too."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = CGROUPS / controller / own[controller].lstrip("/") / f"large_base_{os.getpid()}"
    group.mkdir()
    try:
        (group / limit).write_text(str(size))
        yield group
    finally:
        group.rmdir()


def run(settings: Settings) -> Table:
    table = Table("LoRA on random bf16 files, with `--offload_parameters` and `--offload_dir`")
    try:
        with limited_group(RAM_BYTES) as group, tempfile.TemporaryDirectory(dir=settings.output.absolute()) as folder:
            size = base_in_files.write(Path(folder), LAYERS)
            log = settings.output / "large_base.log"
            found = emulated.call("base_in_files:train", log, folder=folder, group=str(group))
    except PermissionError as error:
        table.rows.append({"Not run": f"it may not write {error.filename}. Run this suite as root."})
        return table
    table.rows.append(
        {
            "Files, GiB": f"{size / 2**30:.2f}",
            "Limit of RAM, GiB": f"{RAM_BYTES / 2**30:.2f}",
            "Steps": str(found["steps"]),
            "Loss": f"{found['loss']:.2f}",
            "Device peak, MiB": f"{found['device'] / 2**20:.0f}",
            "Peak of anonymous and shared RAM, GiB": f"{found['ram'] / 2**30:.2f}",
        }
    )
    table.measurements.append(found)
    return table
