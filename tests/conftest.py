"""One process holds both devices: the emulated accelerator is registered before Paddle is imported."""

import os
from collections import Counter

import pytest

from tests import emulated_device

os.environ.update(emulated_device.environment())

import paddle


def pytest_collection_modifyitems(items):
    """`test_auto.py` needs an unused device. Then come the largest files, so that workers end together."""
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != "test_auto.py", -sizes[item.path]))


def use(device):
    """In both modes: `enable_static` goes back to the device that was set when dynamic mode last began."""
    paddle.set_device(device)
    if paddle.in_dynamic_mode():
        paddle.enable_static()
        paddle.set_device(device)
        paddle.disable_static()


@pytest.fixture(autouse=True)
def cpu():
    use("cpu")
    # The trainer fills this once a process, with generators of whichever device it then has.
    paddle.distributed.fleet.meta_parallel.get_rng_state_tracker().reset()


@pytest.fixture
def npu(cpu):
    use("npu")
    yield
    paddle.set_device("cpu")


@pytest.fixture
def lazy_device(npu):
    with emulated_device.lazy(1):
        yield
