"""Gradients reach the host's sums in their own type, or already added up in fp32."""

import numpy as np
import paddle
import pytest

from tests.support import array
from trainer_plugins.gradients.host_sums import HostSums
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Layout

pytestmark = pytest.mark.usefixtures("lazy_device")
SIZES = [33, 7, 64, 1001, 255, 3, 3, 513]  # some share a block, and some exceed a bucket


def test_both_types_in_any_order():
    random, layout = np.random.default_rng(0), Layout(SIZES, 255)
    sums = HostSums(layout, "float32", "bfloat16", Link(1 << 20), whole=True, measures=True)
    for _ in range(4):
        expected = [np.zeros(size, np.float32) for size in SIZES]
        for index in [*reversed(range(len(SIZES)))] * 3:
            values = paddle.to_tensor(random.normal(size=SIZES[index]).astype(np.float32))
            values = values.astype("bfloat16") if random.random() < 0.5 else values
            expected[index] += array(values)
            sums.add(layout.places[index], values)
        sums.finish()
        for place, wanted in zip(layout.places, expected, strict=True):
            np.testing.assert_array_equal(array(sums.column.view(place)), wanted)
        sums.clear()
