"""In fp16, stock neither unscales master gradients nor skips their overflow. The oracle is stock without them."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import mix_precision_utils as mixed
from paddlenlp.trainer import Trainer as StockTrainer

from tests.support import Calls, array, assert_close, loops, outcome, state, train, user_code
from trainer_plugins import NpuFlattenCallback, OffloadCallback

FP16 = {"fp16": True, "fp16_opt_level": "O2", "adam_epsilon": 1e-3, "max_grad_norm": 0}
MODES = [
    {"offload_optimizer": True},
    {"offload_update": "device", "offload_gradients": True},
    {"offload_parameters": True},
    {"offload_auto": True},
    {"flatten_param_grads": True},
    {"offload_activations": True},
    {"auto_dp": True},
]


def test_every_flag_unscales_and_skips_an_overflow(npu, tmp_path):
    def run(**flags):
        trainer = train(tmp_path, scale_loss=2.0**19, max_steps=8, **FP16, **flags)
        return outcome(trainer), (trainer.lr_scheduler.last_epoch, float(trainer.scaler._scale))

    expected, progress = run(trainer_class=StockTrainer)
    assert 0 < progress[0] < 8  # some steps overflowed, and some did not
    for flags in MODES:
        print(flags)
        found, own_progress = run(amp_master_grad=True, **flags)
        assert own_progress == progress
        assert_close(found, expected, 2e-2)


@pytest.mark.parametrize("flags", [MODES[0], MODES[1], MODES[5]], ids=str)
def test_a_callback_that_unscales_sees_true_gradients(npu, tmp_path, flags):
    def run(name, **flags):
        def look(model, optimizer, scaler, **_):
            scaler.unscale_(optimizer)
            norms.append(user_code.length(getattr(param, name) for param in model.parameters()))

        norms, callbacks = [], [Calls(on_optimizer_begin=look)]
        trainer = train(tmp_path, callbacks=callbacks, scale_loss=256.0, max_steps=2, **FP16, **flags)
        return outcome(trainer) | {"norms": np.array(norms)}

    assert_close(run("main_grad", amp_master_grad=True, **flags), run("grad", trainer_class=StockTrainer), 2e-2)


@pytest.mark.parametrize("clips", [False, True])
def test_a_plain_loop(npu, clips):
    def run(callback):
        params, scaler = loops.parameters(dtypes=["float16"]), paddle.amp.GradScaler(init_loss_scaling=64.0)
        optimizer = paddle.optimizer.Momentum(0.1, parameters=params, multi_precision=True)
        if callback:
            mixed.MixPrecisionLayer(paddle.nn.ParameterList(params))
            loops.begin(optimizer := mixed.MixPrecisionOptimizer(optimizer), [callback])
            optimizer.step()
        for step in range(3):
            loops.backward(params, step)
            if step == 1:
                params[0].scale(np.inf).sum().backward()
            if clips:
                scaler.unscale_(optimizer)
                with paddle.no_grad():
                    for param in params:
                        (param.main_grad if callback else param.grad).clip_(-0.01, 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
        return {param.name: array(param) for param in params} | state(optimizer)

    for callback in (OffloadCallback(), OffloadCallback(gradients=True), NpuFlattenCallback()):
        assert_close(run(callback), run(None), 2e-2)
