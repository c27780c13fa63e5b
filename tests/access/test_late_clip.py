"""In a plain loop on the CPU, a gradient has the stock clip's value whenever it is next used."""

import paddle
import pytest

from tests.support import array, assert_close, loops
from trainer_plugins import NpuFlattenCallback, OffloadCallback
from trainer_plugins.compat.paddle import grads

MODES = {
    "offload": lambda: [OffloadCallback()],
    "device update": lambda: [OffloadCallback(update="device")],
    "gradients": lambda: [OffloadCallback(gradients=True)],
    "flat": lambda: [NpuFlattenCallback()],
    "flat offload": lambda: [NpuFlattenCallback(), OffloadCallback()],
}


def train(callbacks, after_step):
    params = loops.parameters([(7, 5), (300,), (33, 41)])
    optimizer = paddle.optimizer.Momentum(0.1, parameters=params, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    loops.begin(optimizer, callbacks)
    seen = []
    for step in range(3):
        loops.backward(params, step)
        optimizer.step()
        seen += after_step(params, optimizer) or []
    return dict(enumerate([*seen, *map(array, params)]))


def reads(params, optimizer):
    seen = [array(params[0].grad), array(params[0].grad), params[2].gradient()]
    optimizer.clear_grad()
    return [*seen, array(params[1].grad)]


def has_paddle_read(params, optimizer):
    norm = paddle.nn.utils.clip_grad_norm_(params, 100.0)
    optimizer.clear_grad(set_to_zero=False)
    return [array(norm)]


def clears_one(params, optimizer):
    params[0].clear_gradient()


def assigns_one(params, optimizer):
    params[1].grad = paddle.ones([300])


def steps_again(params, optimizer):
    optimizer.step()
    optimizer.clear_grad()


@pytest.mark.parametrize("after_step", [reads, has_paddle_read, clears_one, steps_again, assigns_one])
@pytest.mark.parametrize("mode", MODES)
def test_what_follows_the_step_finds_clipped_gradients(mode, after_step):
    assert_close(train(MODES[mode](), after_step), train([], after_step))


@pytest.mark.parametrize("mode", ["offload", "flat offload"])
def test_a_loop_that_clears_them_makes_no_pass_for_it(mode, monkeypatch):
    scaled, factors = grads.scaled, []
    monkeypatch.setattr(grads, "scaled", lambda gradient, factor: factors.append(factor) or scaled(gradient, factor))
    train(MODES[mode](), lambda _, optimizer: optimizer.clear_grad())
    assert not factors
    train(MODES[mode](), reads)
    assert factors
