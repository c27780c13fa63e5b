"""One process holds both devices, and each test starts from the same state of it."""

import gc
import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import emulated_device
from tests.processes import forks

# The device is registered when Paddle is imported. NumPy's idle threads would spin on the other worker's core.
os.environ.update(emulated_device.environment(), OPENBLAS_NUM_THREADS="1")
# On AMD, Paddle's MKL keeps to SSE and multiplies four times as slowly. This selects its kernels for AVX2.
if {"AuthenticAMD", "avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
    os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
gc.disable()  # until the imports are done

import paddle  # noqa: E402
from paddlenlp.quantization import quantization_utils  # noqa: E402
from paddlenlp.utils.log import logger  # noqa: E402

from tests.support import leftovers  # noqa: E402


def pytest_configure(config):
    logger.set_level("INFO")  # or each trainer prints 180 settings
    quantization_utils.gc = SimpleNamespace(collect=int)  # it collects for each layer, and that takes minutes
    if not hasattr(config, "workerinput"):  # workers inherit the servers
        stack = ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(forks.servers())


def pytest_collection_modifyitems(items):
    """The largest files come first, so that workers end together.

    Before them, each worker gets one whose sizes follow the device's capacity. Any cap has to include the chunks that
    earlier tests have left reserved.
    """
    on_a_new_device = ("test_experts.py", "test_streamed_memory.py")
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in on_a_new_device, -sizes[item.path]))


def pytest_collection_finish():
    """Collecting garbage among all the modules takes a quarter of a second, and tests of memory do it often."""
    gc.freeze()
    gc.enable()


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
    variables = dict(os.environ)
    yield
    leftovers.restore_environment(variables)
    leftovers.end_loaders()
    leftovers.end_giving_way()


@pytest.fixture
def npu(cpu):
    use("npu")
    yield
    paddle.set_device("cpu")


@pytest.fixture
def lazy_device(npu):
    with emulated_device.lazy(1):
        yield


@pytest.fixture
def gapless_device(npu):
    """A cap of `release_cache()` and some bytes leaves exactly those bytes, whatever earlier tests have done."""
    fillers = leftovers.fill_gaps()
    yield
    fillers.clear()
