import paddle
import pytest

from tests import emulated_device as emu
from tests.support import array
from trainer_plugins.compat import devices, tensors
from trainer_plugins.memory.link import Link


def test_when_pinning_fails_it_warns_once_and_goes_on(npu, caplog):
    link = Link(1024)
    link.pinning = True  # this build of Paddle has no pinned memory, so the attempt really fails
    buffers = [link.host_zeros(5, "float32") for _ in range(2)]
    assert [array(buffer).tolist() for buffer in buffers] == [[0] * 5] * 2
    assert caplog.text.count("going on unpinned") == 1


def test_a_download_is_split_and_arrives_only_when_waited_for(npu):
    link = Link(1024)
    target, source = link.host_zeros(1000, "float32"), paddle.ones([1000])
    emu.reset_counters()
    with emu.lazy(1):
        transfer = link.download([(target, source)], link.mark())
        assert tensors.as_array(target).sum() == 0
        transfer.wait()
    assert tensors.as_array(target).sum() == 1000
    assert emu.counters()["largest_copy"] == 1024


def test_pinning_stops_short_of_paddles_limit():
    flag = "FLAGS_fraction_of_cuda_pinned_memory_to_use"
    before = paddle.get_flags(flag)
    paddle.set_flags({flag: 1e-9})
    try:
        with pytest.raises(MemoryError, match=flag):
            devices.pinned(paddle.ones([2**16]))
    finally:
        paddle.set_flags(before)
