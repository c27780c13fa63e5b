"""What a finished test leaves in its process, and would otherwise pass on to the next."""

import os
import threading
from contextlib import suppress

import paddle
from paddle.io.dataloader import dataloader_iter

from tests import emulated_device as emu
from trainer_plugins.compat.paddle import devices
from trainer_plugins.memory import pressure

_SMALLEST_TENSOR = 64  # bytes


def restore_environment(variables):
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


def end_loaders():
    """A run that stops within an epoch leaves its loader's threads waiting for ever, with batches on the device."""
    for thread in threading.enumerate():
        loader = getattr(getattr(thread, "_target", None), "__self__", None)
        if isinstance(loader, dataloader_iter._DataLoaderIterSingleProcess):
            loader._thread_done_event.set()
            if queue := loader._blocking_queue:
                queue.close()
            thread.join()
    dataloader_iter._loader = None


def end_giving_way():
    """What a job under `--offload_auto` has left would give way to a later test, and so add to its cap."""
    pressure._pressures.clear()
    for tap in filter(None, devices._taps.values()):
        tap.ask_after(None)
        tap.cache_up_to(None)


def fill_gaps():
    """Returns tensors that take up the free parts of the allocator's chunks.

    One small tensor that is left on the device keeps its whole chunk reserved, and the gap would add to every cap.
    """
    fillers, reserved = [], emu.release_cache()
    size = reserved - emu.live_bytes()
    if size:
        with emu.capped(reserved):
            while (size := min(size, reserved - emu.live_bytes())) >= _SMALLEST_TENSOR:
                with suppress(MemoryError):
                    fillers.append(paddle.empty([size], "uint8"))
                    continue
                size //= 2
    return fillers
