"""An accelerator named "npu" for machines that have only a CPU. Importing this package does not import Paddle."""

from .compiler import build
from .controls import (
    PageLocks,
    ascend,
    broken,
    capped,
    counters,
    idle_at,
    keep_busy,
    lazy,
    link,
    live_bytes,
    peak_bytes,
    release_cache,
    reset_counters,
    reset_peak,
    selected_device,
    timed,
)
from .ranks import run_ranks
from .variables import environment

__all__ = [
    "PageLocks",
    "ascend",
    "broken",
    "build",
    "capped",
    "counters",
    "environment",
    "idle_at",
    "keep_busy",
    "lazy",
    "link",
    "live_bytes",
    "peak_bytes",
    "release_cache",
    "reset_counters",
    "reset_peak",
    "run_ranks",
    "selected_device",
    "timed",
]
