"""Codes and scales, expanded with Paddle's operators, beside a plain implementation of the format."""

import numpy as np
import pytest

from tests.support import array
from tests.support.bases import rounded as plainly_rounded
from trainer_plugins.foundation import dtypes
from trainer_plugins.memory import rounded
from trainer_plugins.memory.link import Link

pytestmark = pytest.mark.usefixtures("npu")


def round_trip(values, bits):
    link, length = Link(1 << 20), len(values) + -len(values) % 64
    part = rounded.allocate(length, values.dtype.name, rounded.Form(bits, on_device=True), link).part(0, len(values))
    assert part.fill(values, link)
    return array(rounded.expand(part.codes.holder, part.scales.holder, bits)).astype(np.float32)[: len(values)]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("length", "size"), [(1, 1), (33, 1e3), (2080, 1e-5), (300_001, 0.02)])
def test_they_are_the_formats(bits, dtype, length, size):
    values = (np.random.default_rng(length).standard_t(5, length) * size).astype(dtypes.numeric(dtype))
    values[64:96] = 0
    np.testing.assert_array_equal(round_trip(values, bits), plainly_rounded(values.astype(np.float32), dtype, bits))


@pytest.mark.parametrize(("bits", "most"), [(8, 3e-5), (4, 7e-3)])
def test_the_error_of_normal_weights(bits, most):
    values = np.random.default_rng(0).standard_normal(1 << 16).astype(np.float32)
    assert np.mean((round_trip(values, bits) - values) ** 2) < most
