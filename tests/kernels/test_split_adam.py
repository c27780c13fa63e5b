"""Adam's loop for the weights and then its loop for the state leave the same bits as the whole loop."""

import numpy as np
import pytest

from trainer_plugins.foundation import dtypes
from trainer_plugins.kernels import adam_loop
from trainer_plugins.kernels.adam_loop import Coefficients, Writes
from trainer_plugins.kernels.elements import Operand

LENGTHS = np.array([1, 7, 33, 1000, 65_535, 65_536] * 4)  # vectors, and what is left over


def columns(gradient, weight, amsgrad):
    random = np.random.default_rng(0)
    types = {"grad": gradient, "weight": weight} | dict.fromkeys(["moment1", "moment2", "master"], "float32")
    found = {}
    for name, dtype in (types | ({"largest": "float32"} if amsgrad else {})).items():
        values = random.normal(size=LENGTHS.sum())
        found[name] = (values**2 if name in ("moment2", "largest") else values).astype(dtypes.numeric(dtype))
    return found


def run(arrays, writes):
    options = Coefficients(0.7, -1.1, 1.1, 0.013, 0.17, 0.9, 0.95, 0.997, 0.3, 1e-6)
    starts = LENGTHS.cumsum() - LENGTHS
    operands = {name: Operand(one.ctypes.data + starts * one.itemsize, one.dtype.name) for name, one in arrays.items()}
    table = np.array(options, np.float32).reshape(-1, 1)
    adam_loop.adam(np.zeros_like(LENGTHS), LENGTHS, table, **{"largest": None} | operands, writes=writes)


def differing(found, expected):
    return {name for name in expected if found[name].tobytes() != expected[name].tobytes()}


# An fp32 weight shows every bit of the first pass, nearly all of which a half type rounds away.
@pytest.mark.parametrize(
    "form", [("float32", "bfloat16", False), ("float16", "float16", True), ("float32", "float32", False)], ids=str
)
def test_two_passes_equal_one(form):
    before, whole, split = columns(*form), columns(*form), columns(*form)
    run(whole, Writes.ALL)
    assert differing(whole, before) == before.keys() - {"grad"}
    run(split, Writes.WEIGHTS)
    assert differing(split, before) == {"weight"}
    assert "weight" not in differing(split, whole)
    split["weight"][:] = before["weight"]
    run(split, Writes.STATE)
    assert differing(split, whole | {"weight": before["weight"]}) == set()
