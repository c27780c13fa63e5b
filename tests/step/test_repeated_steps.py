"""A step reuses what the last one derived. A change after two equal steps, and its undoing, must still count."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.regularizer import L1Decay, L2Decay

from tests.support import array, assert_close, loops, state
from trainer_plugins import NpuFlattenCallback, OffloadCallback


def attribute(owner, name, value):
    """A change is a generator, which undoes it when it is resumed."""

    def change(params, optimizer):
        target = owner(params, optimizer)
        before = getattr(target, name)
        setattr(target, name, value)
        yield
        setattr(target, name, before)

    return change


def of_parameter(name, value):
    return attribute(lambda params, _: params[3], name, value)


def of_optimizer(name, value):
    return attribute(lambda _, optimizer: optimizer, name, value)


def rate_in_place(params, _):
    params[3].optimize_attr["learning_rate"] = 0.2
    yield
    params[3].optimize_attr["learning_rate"] = 1.0


def weight_from_outside(params, _):
    for _ in range(2):
        (params[3] * 0.5).detach()._share_buffer_to(params[3])
        yield


def gradient_from_outside(params, _):
    for _ in range(2):
        (params[3].grad * -3)._share_buffer_to(params[3].grad)
        yield


def gradient_released(params, _):
    params[3].clear_gradient(False)
    yield


CHANGES = {
    "a rate in place": rate_in_place,
    "a new dict of rates": of_parameter("optimize_attr", {"learning_rate": 3.0}),
    "need_clip": of_parameter("need_clip", False),
    "frozen": of_parameter("stop_gradient", True),
    "a regularizer": of_parameter("regularizer", L1Decay(0.3)),
    "a coefficient in place": attribute(lambda params, _: params[2].regularizer, "_coeff", 2.0),
    "beta1": of_optimizer("_beta1", 0.5),
    "epsilon": of_optimizer("_epsilon", 0.5),
    "the decay": of_optimizer("_weight_decay", 0.9),
    "the decay's filter": of_optimizer("_apply_decay_param_fun", lambda name: name != "p3"),
    "a limit in place": attribute(lambda _, optimizer: optimizer._grad_clip, "clip_norm", 0.5),
    "no clip": of_optimizer("_grad_clip", None),
    "a clip of each tensor": of_optimizer("_grad_clip", nn.ClipGradByNorm(2.0)),
    "a clip of values": of_optimizer("_grad_clip", nn.ClipGradByValue(0.1)),
    "a weight": weight_from_outside,
    "a gradient": gradient_from_outside,
    "no gradient": gradient_released,
}


def run(change, callbacks):
    params = loops.parameters()
    params[2].regularizer = L2Decay(0.1)
    clip = nn.ClipGradByGlobalNorm(5.0)
    optimizer = paddle.optimizer.AdamW(0.1, parameters=params, epsilon=0.01, weight_decay=0.1, grad_clip=clip)
    loops.begin(optimizer, callbacks)
    changing = change(params, optimizer) if change else iter(())
    for step in range(5):
        loops.backward(params, step)
        if step in (2, 3):
            with paddle.no_grad():
                next(changing, None)
        optimizer.step()
        optimizer.clear_grad()
    return {param.name: array(param) for param in params} | state(optimizer)


@pytest.mark.parametrize("name", CHANGES)
def test_a_late_change_takes_effect(name):
    stock = run(CHANGES[name], [])
    assert any(not np.allclose(stock[key], value, atol=1e-3) for key, value in run(None, []).items())
    for callback in (NpuFlattenCallback(), OffloadCallback()):
        assert_close(run(CHANGES[name], [callback]), stock)
