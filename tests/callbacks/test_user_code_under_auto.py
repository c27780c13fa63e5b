"""The user's code finds stock's tensors under `--offload_auto`, whether or not they have just given way."""

import gc
from contextlib import suppress
from functools import partial

import paddle
import pytest
from paddle import nn

from tests import emulated_device as emu
from tests.support import Calls, array, assert_close, make_trainer, weights
from tests.support.models import Tagger
from trainer_plugins.compat.paddle import devices
from trainer_plugins.memory import pressure

pytestmark = pytest.mark.usefixtures("npu")


def jump():
    """A request that no device can meet. Everything gives way before it fails."""
    with suppress(MemoryError):
        paddle.empty([2 * devices.capacity()], "uint8")
    assert pressure.spare_bytes() < 8192  # the model takes 47 KiB in training


def head(model):
    return model.layers[3].weight


def moment(model, optimizer):
    return optimizer._accumulators["moment1"][model.parameters()[3].name]


def after_each_step(make, act, **job):
    """`act` gets a list in which to keep things. It returns a tensor to compare, if it likes."""

    def hear(model, optimizer, **_):
        with paddle.no_grad():
            seen.append(act(model, optimizer, kept))

    kept, seen = [], []
    trainer = make(callbacks=[Calls(on_step_end=hear)], **job)
    trainer.train()
    return weights(trainer.model) | {step: array(value) for step, value in enumerate(seen) if value is not None}


def new_memory(make, jump):
    def act(model, _, kept):
        if kept:  # in the first step they stream
            nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()) * 0.9, model.parameters())
        if len(kept) == 2:
            jump()
        kept.append(None)

    return after_each_step(make, act)


def a_view_and_a_twin_from_the_first_step(make, jump):
    def act(model, _, kept):
        kept += [] if kept else [head(model)[:8], model.layers[1].weight.detach()]
        kept[0].zero_()
        return kept[1] * 1

    return after_each_step(make, act)


def a_view_that_outlasts_training(make, jump):
    kept = []
    trainer = make(callbacks=[Calls(on_optimizer_begin=lambda model, state, **_: note(model, state))])

    def note(model, state):
        with paddle.no_grad():
            kept.extend([head(model)[:8]] if state.global_step == 2 else [])

    trainer.train()
    kept[0].zero_()
    return weights(trainer.model)


def operators_on_listed_weights_and_state(make, jump):
    def act(model, optimizer, kept):
        kept.append(None)
        jump()
        listed = model.parameters() if len(kept) > 1 else []  # in the first step they stream
        return paddle.to_tensor([float(paddle.linalg.norm(one)) for one in (*listed, moment(model, optimizer))])

    return after_each_step(make, act)


def state_that_is_kept_from_the_first_step(make, jump):
    def act(model, optimizer, kept):
        kept += [] if kept else [moment(model, optimizer)]
        kept[0].scale_(0.1)
        jump()

    return after_each_step(make, act)


def another_type_for_a_while(make, jump):
    def act(model, _, kept):
        kept.append(None)
        if len(kept) == 2:
            model.to(dtype="float64")
            model.to(dtype="float32")
            jump()

    return after_each_step(make, act)


def unfreezing_as_a_step_begins(make, jump):
    def model():
        head(network := Tagger()).stop_gradient = True
        return network

    def thaw(model, state, **_):
        head(model).stop_gradient = state.global_step < 2

    def optimizer(model, rate):
        return paddle.optimizer.AdamW(rate, epsilon=1e-4, parameters=model.parameters())

    (trainer := make(model=model, optimizer=optimizer, callbacks=[Calls(on_step_begin=thaw)])).train()
    return weights(trainer.model)


def a_plain_loop_after_an_exception(make, jump):
    trainer = make(callbacks=[Calls(on_step_end=lambda state, **_: 1 / (state.global_step - 2))])
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    jump()
    optimizer, ids = paddle.optimizer.SGD(0.1, parameters=trainer.model.parameters()), paddle.ones([1, 4], "int64")
    trainer.model(ids, ids)[0].backward()
    optimizer.step()
    return weights(trainer.model)


def a_step_by_hand_after_training(make, jump):
    (trainer := make()).train()
    jump()
    trainer.model(*[paddle.ones([1, 4], "int64")] * 2)[0].backward()
    trainer.lr_scheduler.step(1)  # at the end its rate is zero
    trainer.optimizer.step()
    return weights(trainer.model)


@pytest.mark.parametrize(
    "program",
    [
        new_memory,
        a_view_and_a_twin_from_the_first_step,
        a_view_that_outlasts_training,
        operators_on_listed_weights_and_state,
        state_that_is_kept_from_the_first_step,
        another_type_for_a_while,
        unfreezing_as_a_step_begins,
        a_plain_loop_after_an_exception,
        a_step_by_hand_after_training,
    ],
    ids=lambda program: program.__name__,
)
def test_it_gets_stocks_result_and_leaves_nothing_behind(tmp_path, program):
    make = partial(make_trainer, tmp_path, model=Tagger, adam_epsilon=1e-4)
    expected = program(make, jump=lambda: None)
    gc.collect()
    before = emu.live_bytes()
    assert_close(program(partial(make, offload_auto=True), jump), expected)
    gc.collect()
    assert emu.live_bytes() - before < 8192
