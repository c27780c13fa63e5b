"""One process holds both devices: the emulated accelerator is registered before Paddle is imported."""

import os

import pytest

from tests import emulated_device

os.environ.update(emulated_device.environment())

import paddle


@pytest.fixture(autouse=True)
def cpu():
    paddle.set_device("cpu")
    # The trainer fills this once a process, with generators of whichever device it then has.
    paddle.distributed.fleet.meta_parallel.get_rng_state_tracker().reset()


@pytest.fixture
def npu(cpu):
    paddle.set_device("npu")
    yield
    paddle.set_device("cpu")
