"""The RAM that the system cannot take back: anonymous and shared pages, and not those of files.

The emulated device's memory is the process's too, and is left out: on a real machine it is the card's.
"""

import ctypes
import gc
import threading
from pathlib import Path

from tests import emulated_device as emu


def held_ram():
    lines = [line.split() for line in Path("/proc/self/status").read_text().splitlines()]
    return 1024 * sum(int(words[1]) for words in lines if words[0] in ("RssAnon:", "RssShmem:")) - emu.peak_bytes()


def peak_ram(action):
    """While it runs, sampled every 2 ms."""

    def sample():
        while not done.wait(0.002):
            samples.append(held_ram())

    samples, done, sampler = [held_ram()], threading.Event(), threading.Thread(target=sample)
    sampler.start()
    try:
        action()
    finally:
        done.set()
        sampler.join()
    return max(samples)


def added_ram(action):
    """That peak, over what the process held before with its heap trimmed."""
    gc.collect()
    emu.release_cache()
    emu.reset_peak()
    ctypes.CDLL(None).malloc_trim(0)
    before = held_ram()
    return peak_ram(action) - before
