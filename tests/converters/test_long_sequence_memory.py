"""What one more logit and one more token cost on the device, in bf16 O2 with weights and activations on the host."""

from functools import partial

import pytest

from tests.processes.jobs import alone
from tests.support import SMALL, TINY
from tests.support.long_rows import OFFLOADED, peak_bytes

pytestmark = pytest.mark.usefixtures("gapless_device")


def test_one_more_logit(tmp_path):
    """The model is narrow, since a word also brings a column of the output weight, and that column's gradients."""
    tokens, few, many = 1024, 8192, 24576
    small, large = (peak_bytes(tmp_path, TINY | {"vocab_size": words}, tokens, **OFFLOADED) for words in (few, many))
    cost = (large - small) / (tokens * (many - few))
    print(f"One more logit costs {cost:.2f} device bytes.")
    assert 0 < cost <= 0.5


def test_one_more_token(tmp_path):
    """Pieces follow the room, so the cap grows with the tokens. Of three layers, one has a neighbour on each side."""
    size, short, long = SMALL | {"num_key_value_heads": 1, "num_hidden_layers": 3}, 1024, 4096
    hidden = size["hidden_size"]
    job = partial(peak_bytes, size=size, recompute=True, **OFFLOADED)
    small, large = (  # groups follow the device's capacity, to which the remains of earlier tests would add
        alone(partial(job, tokens=tokens, cap=96 * hidden * tokens), tmp_path / str(tokens)) for tokens in (short, long)
    )
    cost = (large - small) / (long - short) / hidden
    print(f"One more token costs {cost:.1f} hidden sizes of device bytes.")
    assert 0 < cost <= 36


def test_few_logits_stay_whole_beside_a_large_trained_weight(tmp_path):
    """Its gradient in fp32 would weigh more than the logits that pieces save."""
    size = SMALL | {"vocab_size": 24576, "num_hidden_layers": 1}
    weight = 2 * size["vocab_size"] * size["hidden_size"]
    assert peak_bytes(tmp_path, size, 80, **OFFLOADED) < 3.5 * weight  # pieces take it 4 times
