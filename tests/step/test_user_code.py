"""On one rank, whatever the user's code does to weights, gradients and state gives the stock result."""

import copy
import threading
from contextlib import suppress

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import Trainer as StockTrainer

from tests import emulated_device as emu
from tests.support import (
    SMALL,
    Calls,
    assert_close,
    llama,
    loops,
    make_trainer,
    outcome,
    parameter_count,
    train,
    user_code,
)
from trainer_plugins import NpuFlattenCallback, OffloadCallback, whole

TAKEN = {"offload_gradients": True}
MODES = [
    TAKEN,
    {"offload_optimizer": True},
    {"flatten_param_grads": True},
    {**TAKEN, "flatten_param_grads": True, "offload_update": "device", "offload_ratio": 0.5},
]
BF16 = {"bf16": True, "fp16_opt_level": "O2"}


@pytest.mark.parametrize("seed", range(24))
def test_random_scripts(tmp_path, seed):
    paddle.set_device("cpu" if seed % 4 == 3 else "npu")
    script = user_code.random_script(seed)
    print(script)
    common = {"release_grads": seed % 3 == 0}
    expected = user_code.run(script, tmp_path, trainer_class=StockTrainer, **common)
    for flags in (*MODES, {"offload_dir": str(tmp_path)}):
        assert_close(user_code.run(script, tmp_path, **flags, **common), expected)


@pytest.mark.parametrize("action", user_code.ACTIONS)
def test_each_action_before_the_step(npu, tmp_path, action):
    script = [("on_optimizer_begin", action)]
    assert_close(user_code.run(script, tmp_path, **TAKEN), user_code.run(script, tmp_path, trainer_class=StockTrainer))


@pytest.mark.parametrize("unscales", [False, True])
def test_gradients_under_a_loss_scaler(npu, tmp_path, unscales):
    def run(**flags):
        seen = []

        def clip(model, optimizer, scaler, **_):
            if unscales:
                scaler.unscale_(optimizer)
            seen.append(user_code.length(user_code.gradients(model)))
            paddle.nn.utils.clip_grad_value_(model.parameters(), 0.01 if unscales else 2.0)

        callbacks = [Calls(on_optimizer_begin=clip)]
        trainer = train(tmp_path, callbacks=callbacks, fp16=True, scale_loss=256.0, adam_epsilon=1e-3, **flags)
        return outcome(trainer) | {"norms": np.array(seen)}

    assert_close(run(**TAKEN), run(trainer_class=StockTrainer), 1e-2)


def test_a_plain_loop_that_unscales_and_clips(npu):
    def run(callbacks):
        params, scaler = loops.parameters(), paddle.amp.GradScaler(init_loss_scaling=64.0)
        optimizer = paddle.optimizer.Momentum(0.1, parameters=params)
        loops.begin(optimizer, callbacks)
        optimizer.step()
        for step in range(3):
            loops.backward(params, step)
            scaler.unscale_(optimizer)
            paddle.nn.utils.clip_grad_value_(params, 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
        return {param.name: param.numpy() for param in params}

    assert_close(run([OffloadCallback(gradients=True)]), run([]))


def test_master_gradients_can_be_edited(npu, tmp_path):
    def halve(model, **_):
        for param in model.parameters()[::2]:
            param.main_grad.scale_(0.5)

    flags = {**BF16, "amp_master_grad": True, "gradient_accumulation_steps": 2, "adam_epsilon": 1e-2}
    flags["callbacks"] = [Calls(on_substep_end=halve, on_optimizer_begin=halve)]
    assert_close(outcome(train(tmp_path, **flags, **TAKEN)), outcome(train(tmp_path, **flags)), 3e-2)


class SignSGD(paddle.optimizer.SGD):
    @paddle.no_grad()
    def step(self):
        pairs = [(param, param.grad.sign()) for param in self._parameter_list[1:] if param.grad is not None]
        self._apply_optimize(None, None, pairs)


class SignedListing(paddle.optimizer.SGD):
    def backward(self, *args, **kwargs):
        return [(param, gradient.sign()) for param, gradient in super().backward(*args, **kwargs)]

    def step(self):
        self.minimize(paddle.zeros([]))


class FirstTwo(paddle.optimizer.SGD):
    def step(self):
        self.minimize(paddle.zeros([]), parameters=self._parameter_list[:2])


@pytest.mark.parametrize("kind", [SignSGD, SignedListing, FirstTwo])
def test_an_optimizer_chooses_its_gradients(npu, kind):
    def make(params):
        return kind(0.1, parameters=params, grad_clip=paddle.nn.ClipGradByGlobalNorm(20.0))

    for callback in (OffloadCallback(), OffloadCallback(gradients=True), NpuFlattenCallback()):
        assert_close(loops.run(make, [callback]), loops.run(make))


def small_llama_with(action, folder):
    trainer = make_trainer(
        folder,
        lambda: llama(SMALL),
        [Calls(on_optimizer_begin=action)],
        max_steps=2,
        optimizer_bucket_mb=0.25,
        **TAKEN,
        **BF16,
    )
    emu.reset_peak()
    return trainer


def test_a_gradient_leaves_the_device_again(npu, tmp_path):
    emu.reset_peak()
    before = emu.live_bytes()
    trainer = small_llama_with(paddle.no_grad()(lambda model, **_: user_code.scale_gradients(model, None)), tmp_path)
    trainer.train()
    assert (emu.peak_bytes() - before) / parameter_count(trainer.model) <= 2.6


def test_holding_all_gradients_with_no_room_names_the_remedy(npu, tmp_path):
    def hold(model, **_):
        with emu.capped(0), suppress(MemoryError):
            others = []
            while True:
                others.append(paddle.empty([2**16]))
        with emu.capped(paddle.device.memory_reserved() + 2**20):
            user_code.gradients(model)

    with pytest.raises(MemoryError, match=r"gradient of \S+ .*--max_grad_norm"):
        small_llama_with(hold, tmp_path).train()


def test_a_forward_pass_on_another_thread(npu, tmp_path):
    def look(model, **_):
        thread = threading.Thread(target=paddle.no_grad()(model), args=[paddle.ones([1, 4], "int64")])
        thread.start()
        thread.join()

    flags = {"callbacks": [Calls(on_substep_end=look)], "gradient_accumulation_steps": 2, "adam_epsilon": 1e-4}
    assert_close(outcome(train(tmp_path, **flags, **TAKEN)), outcome(train(tmp_path, **flags)))


def test_a_deep_copy_is_a_plain_model(npu, tmp_path):
    copies = []
    train(tmp_path, callbacks=[Calls(on_step_end=lambda model, **_: copies.append(copy.deepcopy(model)))], **TAKEN)
    plain = llama()
    assert vars(copies[0]).keys() == vars(plain).keys()
    assert not copies[0]._forward_pre_hooks
    assert {type(param) for param in copies[0].parameters()} == {type(plain.lm_head.weight)}


@pytest.mark.parametrize("event", ["on_step_end", "on_step_begin", "on_optimizer_begin"])
@pytest.mark.parametrize("flags", MODES, ids=str)
def test_a_new_optimizer(npu, tmp_path, event, flags):
    def run(**flags):
        def switch(model, state, **_):
            if state.global_step == 2:
                trainer.optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())

        trainer = make_trainer(tmp_path, user_code.Network, [Calls(**{event: switch})], max_steps=5, **flags)
        trainer.train()
        return outcome(trainer), trainer.optimizer

    found, optimizer = run(**flags)
    assert_close(found, run()[0])
    if flags == TAKEN:
        assert all(value.place.is_cpu_place() for value in user_code.moments(optimizer, "velocity"))


@pytest.mark.parametrize("flags", MODES, ids=str)
def test_the_gradients_norm_is_logged(npu, tmp_path, flags):
    logged, norms = [], []
    look = Calls(on_optimizer_begin=lambda model, **_: norms.append(user_code.length(user_code.gradients(model))))
    train(tmp_path, callbacks=[look], trainer_class=StockTrainer)
    train(tmp_path, callbacks=[Calls(on_log=lambda logs, **_: logged.append(logs))], logging_steps=1, **flags)
    assert [logs["grad_norm"] for logs in logged if "loss" in logs] == pytest.approx(norms, rel=1e-4)


def test_state_of_another_form_is_refused(npu, tmp_path):
    def widen(optimizer, **_):
        table = optimizer._accumulators["moment1"]
        table[next(iter(table))] = paddle.zeros([3])

    with pytest.raises(RuntimeError, match=r"moment1_0 was changed to float32\[3\]"):
        train(tmp_path, callbacks=[Calls(on_step_end=widen)], offload_optimizer=True)


def test_whole_leaves_a_plain_model_alone():
    model = user_code.Network()
    with whole(model), whole([model.head, model.hidden.weight]), whole(model.head.bias):
        model.head.bias.set_value(np.ones(64, "float32"))
    assert model.head.bias.numpy().sum() == 64
    with pytest.raises(TypeError, match="not str"):
        whole(["head"])
