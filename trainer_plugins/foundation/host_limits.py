"""The cores and the memory that this rank may use, which in a container are not the machine's."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of control groups: its folder, the limit, the use, and the part of that which is only a cache.
_MEMORY_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class Memory(NamedTuple):
    total: int
    available: int


def local_ranks() -> int:
    return int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))


def thread_count() -> int:
    """This rank's share of the launcher's cores or of a quota, and no more than the cores that it is bound to."""
    import joblib  # slow to import

    own, shared = os.sched_getaffinity(0), os.sched_getaffinity(0)
    with suppress(OSError):
        shared |= os.sched_getaffinity(os.getppid())
    usable = joblib.cpu_count()  # fewer than its own cores only under a quota
    return max(1, min(len(own), (usable if usable < len(own) else len(shared)) // local_ranks()))


def memory() -> Memory:
    """For all the ranks of this machine together."""
    machine = psutil.virtual_memory()
    totals, available = zip(Memory(machine.total, machine.available), *_limits(), strict=True)
    return Memory(min(totals), max(0, min(available)))


def is_in_memory(directory: str) -> bool:
    """Whether the files of a directory take RAM."""
    path = Path(directory).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    return bool(mounts) and sorted(mounts, key=lambda mount: len(mount.mountpoint))[-1].fstype in ("tmpfs", "ramfs")


def _limits() -> list[Memory]:
    """Of this process's control group, and of each above it."""
    found = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _MEMORY_FILES:
            root, limit_file, use_file, cache = _MEMORY_FILES[controller]
            own = Path(group.lstrip("/"))
            for folder in (CGROUPS / root / part for part in (own, *own.parents)):
                with suppress(OSError, ValueError):  # there is no such group, or its limit is "max"
                    limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                    statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    found.append(Memory(limit, limit - used + int(statistics.get(cache, 0))))
    return found
