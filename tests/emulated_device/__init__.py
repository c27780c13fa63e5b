"""An accelerator named "npu" for machines that have only a CPU. Importing this package does not import Paddle."""

from .compiler import build
from .controls import capped, counters, lazy, link, live_bytes, peak_bytes, reset_counters, reset_peak
from .ranks import run_ranks
from .variables import environment

__all__ = [
    "build",
    "capped",
    "counters",
    "environment",
    "lazy",
    "link",
    "live_bytes",
    "peak_bytes",
    "reset_counters",
    "reset_peak",
    "run_ranks",
]
