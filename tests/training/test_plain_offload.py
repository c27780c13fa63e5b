"""`trainer_plugins.offload` in a loop with no trainer."""

import paddle
import pytest

import trainer_plugins
from tests import emulated_device as emu
from tests.support import SMALL, Tokens, assert_close, llama, parameter_count, state, weights

pytestmark = pytest.mark.usefixtures("npu")


def loop(**options):
    emu.reset_peak()
    before = emu.live_bytes()
    paddle.utils.unique_name.switch()
    model = llama(SMALL | {"num_hidden_layers": 2})
    clip = paddle.nn.ClipGradByGlobalNorm(1)
    optimizer = paddle.optimizer.AdamW(epsilon=1e-4, parameters=model.parameters(), grad_clip=clip)
    if options:
        model, optimizer = trainer_plugins.offload(model, optimizer, **options)
    for row in Tokens(3).rows:
        model(paddle.to_tensor(row[None, :-1]), labels=paddle.to_tensor(row[None, 1:]))[0].backward()
        optimizer.step()
        optimizer.clear_grad()
    held = (emu.live_bytes() - before) / parameter_count(model)
    return weights(model) | state(optimizer), held


@pytest.mark.parametrize(
    ("options", "held"),
    [({"update": "device"}, 8), ({"gradients": True}, 4), ({"parameters": True, "activations": True}, 0)],
)
def test_the_same_training_in_less_memory(options, held):
    found, found_held = loop(**options)
    assert_close(found, loop()[0])
    assert found_held == pytest.approx(held, abs=0.3)
