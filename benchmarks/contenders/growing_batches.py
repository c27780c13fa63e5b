"""The deep Llama under `--offload_auto` and a cap, with batches that grow after step 3."""

import tempfile
from functools import partial

import numpy as np
import paddle

from benchmarks.contenders.capped_llama import forked
from tests import emulated_device as emu
from tests.support import weights
from tests.support.caps import growing


def train(dtype: str, cap: int | None) -> dict[str, np.ndarray] | None:
    """The weights, unless it runs out of memory. With no cap, it is the stock run."""
    paddle.set_device("npu")
    with tempfile.TemporaryDirectory() as folder, emu.capped(cap or emu.variables.DEFAULT_CAP):
        try:
            return weights(growing(folder, dtype, **({"offload_auto": True} if cap else {})).model)
        except MemoryError:
            return None


def gaps(dtype: str, caps: list[int]) -> list[float | None]:
    """For each cap, the distance of the weight that is furthest from stock, relative to its norm."""
    stock = forked(train, dtype, None)
    return [
        found and max(float(np.linalg.norm(found[key] - stock[key]) / np.linalg.norm(stock[key])) for key in stock)
        for found in map(partial(forked, train, dtype), caps)
    ]
