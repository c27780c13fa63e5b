import threading

import paddle
import pytest

from tests import emulated_device as emu
from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.memory.link import Link

pytestmark = pytest.mark.usefixtures("npu")


def test_a_download_is_split_and_arrives_only_when_waited_for():
    link = Link(1024)
    target, source = devices.host_zeros(1000, "float32"), paddle.ones([1000])
    emu.reset_counters()
    with emu.lazy(1):
        transfer = link.download([(target, source)], link.mark())
        assert tensors.as_array(target).sum() == 0
        transfer.wait()
    assert tensors.as_array(target).sum() == 1000
    assert emu.counters()["largest_copy"] == 1024


@pytest.mark.parametrize("guarded", [True, False])
def test_another_threads_kernels_stay_off_our_streams(guarded):
    """Paddle's own way to copy on a side stream shows that the device can tell."""
    link, pair, side = Link(2**22), (devices.host_zeros(2**20, "float32"), paddle.ones([2**20])), paddle.device.Stream()
    small, done = paddle.ones([4]), threading.Event()

    def collate():
        while not done.wait(1e-4):
            small + small

    loader = threading.Thread(target=collate)
    emu.reset_counters()
    loader.start()
    while emu.counters()["kernels"] < 200:
        if guarded:
            with paddle.device.stream_guard(side):
                pair[0].copy_(pair[1], False)
        else:
            link.download([pair], link.mark()).wait()
    done.set()
    loader.join()
    assert bool(emu.counters()["side_stream_kernels"]) == guarded
