"""What one test leaves behind does not reach the next."""

import threading

import paddle
import pytest

from tests import emulated_device as emu
from tests.support import leftovers, train

MIB = 2**20


def test_a_run_leaves_no_thread_and_no_batch(npu, tmp_path):
    train(tmp_path)  # the first run of a process leaves one scalar
    leftovers.end_loaders()
    emu.release_cache()
    before, threads = emu.live_bytes(), set(threading.enumerate())
    train(tmp_path)
    assert set(threading.enumerate()) - threads
    leftovers.end_loaders()
    emu.release_cache()
    assert not set(threading.enumerate()) - threads
    assert emu.live_bytes() <= before


def test_a_gap_beside_a_leftover_adds_nothing_to_a_cap(gapless_device):
    paddle.empty([8 * MIB], "uint8")  # its chunk goes to the allocator's cache
    leftover = paddle.empty([MIB], "uint8")
    with emu.capped(emu.release_cache()):
        paddle.empty([4 * MIB], "uint8")
    fillers = leftovers.fill_gaps()
    with emu.capped(emu.release_cache()), pytest.raises(MemoryError):
        paddle.empty([1024], "uint8")
    del leftover, fillers
