import numba
import numpy as np
import pytest

from trainer_plugins.foundation import dtypes
from trainer_plugins.kernels import threads
from trainer_plugins.kernels.elements import TOKENS, store
from trainer_plugins.kernels.norm_loop import squared_norms


@numba.njit
def narrow(values, address, token):
    for i in range(len(values)):
        store(address, i, token, values[i])


@pytest.mark.parametrize("dtype", dtypes.HALF)
def test_rounding_is_to_nearest_even_and_keeps_nan(dtype):
    random = np.random.default_rng(0)
    tails = random.choice([0, 0x1000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], 1 << 16)
    values = ((np.arange(1 << 16) << 16) | tails).astype(np.uint32).view(np.float32)
    found = np.empty(len(values), dtypes.numeric(dtype))
    narrow(values, found.ctypes.data, TOKENS[dtype])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found.astype(np.float32), values.astype(found.dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_norms_of_rows_on_several_threads(dtype):
    rows = np.random.default_rng(0).normal(size=(40, 20_001)).astype(dtypes.numeric(dtype))
    addresses = np.array([row.ctypes.data for row in rows])
    found = squared_norms(addresses, np.full(40, 20_001), dtype)
    np.testing.assert_allclose(found, np.square(rows.astype(np.float64)).sum(axis=1), rtol=1e-5)


def test_ranks_of_a_machine_share_its_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(12)))
    monkeypatch.setattr("joblib.cpu_count", lambda: 12)
    assert threads.thread_count() == 12
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", "4")
    assert threads.thread_count() == 3
