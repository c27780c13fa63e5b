"""An epoch that ends within a step leaves its gradients to the next, across that epoch's evaluation and save."""

import pytest

from tests.support import assert_close
from tests.support.epochs import uneven_epochs

MIXES = [
    {"flatten_param_grads": True},
    {"offload_gradients": True, "offload_ratio": 0.5},
    {"offload_parameters": True, "offload_activations": True},
]


@pytest.mark.parametrize("flags", MIXES, ids=" ".join)
def test_on_one_rank(npu, tmp_path, flags):
    assert_close(uneven_epochs(tmp_path / "ours", **flags), uneven_epochs(tmp_path / "stock"))
