"""`--flatten_param_grads`. Each fault of PaddleNLP's plugin has a test here or in tests/updates."""

import contextlib

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import Trainer as StockTrainer
from paddlenlp.trainer.plugins.npu_plugin import npu_accelerate_plugin

from tests import emulated_device as emu
from tests.support import Calls, array, assert_close, loops, make_trainer, outcome, train
from tests.support.optimizers import EVERY, FORMS, SOMETIMES, sparse_run
from tests.support.settings import SETTINGS
from trainer_plugins import NpuFlattenCallback, OffloadCallback


@pytest.mark.parametrize("name", SETTINGS)
def test_training_is_stock(npu, tmp_path, name):
    flags, tolerance = SETTINGS[name]
    stock = train(tmp_path, trainer_class=StockTrainer, **flags)
    for more in ({"trainer_class": StockTrainer, "optimizer_bucket_mb": 32}, {"offload_optimizer": True}):
        with emu.lazy(2):
            ours = train(tmp_path, flatten_param_grads=True, **more, **flags)
        assert_close(outcome(ours), outcome(stock), tolerance)
        assert ours.args.flatten_param_grads


def test_on_the_cpu(tmp_path):
    assert_close(outcome(train(tmp_path, flatten_param_grads=True)), outcome(train(tmp_path)))


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("bucket_mb", [0.001, 32])
@pytest.mark.parametrize("name", EVERY)
def test_every_optimizer_with_idle_parameters(name, bucket_mb, device):
    paddle.set_device(device)
    loop = {"used": SOMETIMES, "release": bucket_mb < 1, "bucket_mb": bucket_mb, **FORMS.get(name, {})}
    assert_close(loops.run(EVERY[name], [NpuFlattenCallback()], **loop), loops.run(EVERY[name], **loop))


def test_lr_ratio_sees_the_real_parameters(npu):
    def make(params):
        return paddle.optimizer.AdamW(0.1, parameters=params, weight_decay=0.5, lr_ratio=lambda p: 1 / (1 + p.ndim))

    assert_close(loops.run(make, [NpuFlattenCallback()]), loops.run(make))


@pytest.mark.parametrize("lazy_mode", [False, True])
def test_sparse_gradients(lazy_mode):
    assert_close(sparse_run([NpuFlattenCallback()], lazy_mode), sparse_run([], lazy_mode))


def test_the_log_says_what_could_not_be_joined(caplog):
    loops.run(EVERY["lamb"], [NpuFlattenCallback()])
    assert "Lamb updates 7 tensors one by one, because it needs the norm of each tensor" in caplog.text


def addresses(model, optimizer):
    moments = [value for name, value in optimizer.state_dict().items() if "moment1" in name]
    return [
        sorted(t.data_ptr() for t in kind)
        for kind in (model.parameters(), [p.grad for p in model.parameters()], moments)
    ]


@pytest.mark.parametrize("release", [False, True])
def test_views_are_made_once_and_no_step_copies_them(npu, tmp_path, release):
    seen, copied = [], []

    def look(state, model, optimizer, **_):
        if state.global_step:
            seen.append(addresses(model, optimizer))
            copied.append(emu.counters()["d2d_bytes"])
            optimizer.set_state_dict({k: v.clone() if "_0" in k else v for k, v in optimizer.state_dict().items()})
            model.set_state_dict({name: array(value) for name, value in model.state_dict().items()})
        emu.reset_counters()

    def after(**_):
        copied.append(emu.counters()["d2d_bytes"])

    flags = {"flatten_param_grads": True, "optimizer_bucket_mb": 32, "release_grads": release}
    trainer = train(tmp_path, callbacks=[Calls(on_optimizer_begin=look, on_optimizer_end=after)], **flags)
    assert seen[0] == seen[1] == seen[2]
    size = sum(4 * value.size for value in map(array, trainer.model.parameters()))
    assert all(kind[-1] - kind[0] < 1.1 * size for kind in seen[0])
    assert max(copied[2::2]) < 100
    assert "step" not in vars(trainer.optimizer)
    first, *others = trainer.model.parameters()
    assert not any(first._is_shared_buffer_with(other) for other in others)


def test_a_view_reads_and_saves_as_its_own_values(npu, tmp_path):
    params = loops.parameters()
    before = [array(param) for param in params]
    optimizer = paddle.optimizer.AdamW(0.0, parameters=params)
    loops.begin(optimizer, [NpuFlattenCallback()])
    loops.backward(params, 0)
    optimizer.step()
    for param, value in zip(params, before, strict=True):
        np.testing.assert_array_equal(param.numpy(), value)
    paddle.save({"w": params[5], "m": optimizer.state_dict()["p5_moment1_0"]}, str(tmp_path / "one"))
    assert (tmp_path / "one").stat().st_size < 2 * before[5].nbytes + 600


def replace_storage(step, params, optimizer):
    (params[0] * 0.5).detach()._share_buffer_to(params[0])
    params[3].clear_gradient(False)
    params[2].clear_gradient()


@pytest.mark.parametrize("callbacks", [[NpuFlattenCallback()], [OffloadCallback(), NpuFlattenCallback()]])
def test_replaced_storage_is_bound_again(npu, callbacks):
    found = loops.run(EVERY["adamw"], callbacks, between=replace_storage)
    assert_close(found, loops.run(EVERY["adamw"], between=replace_storage))


def test_a_parameter_of_another_type_is_refused_by_name():
    def cast(step, params, optimizer):
        wide = params[2].detach().astype("float64")
        params[2].get_tensor()._share_data_with(wide.get_tensor())
        optimizer.step()

    with pytest.raises(RuntimeError, match=r"p2 changed from float32\[300\] to float64"):
        loops.run(EVERY["adamw"], [NpuFlattenCallback()], between=cast)


def test_the_optimizer_goes_on_as_stock_after_training(npu, tmp_path):
    results = []
    for flatten in (False, True):
        trainer = train(tmp_path, flatten_param_grads=flatten, lr_scheduler_type="constant")
        trainer.train()
        trainer.pop_callback(NpuFlattenCallback)
        trainer.args.flatten_param_grads = False
        trainer.train()
        results.append(outcome(trainer))
    assert_close(*results)


@pytest.mark.parametrize("first", [True, False])
def test_the_stock_plugin_on_top_is_an_error_that_names_both(npu, tmp_path, first):
    callbacks = [Calls(on_train_begin=lambda optimizer, **_: npu_accelerate_plugin(optimizer)), NpuFlattenCallback()]
    with pytest.raises(ValueError, match=r"npu_accelerate_plugin.*NpuFlattenCallback"):
        make_trainer(tmp_path, callbacks=callbacks if first else callbacks[::-1]).train()


def test_gradients_that_paddle_casts_to_fp32(npu):
    def run(callbacks):
        paddle.utils.unique_name.switch()
        paddle.seed(1)
        model = paddle.nn.Linear(4, 3)
        optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
        paddle.amp.decorate(model, optimizer, "O2", "bfloat16", master_grad=True)
        loops.begin(optimizer, callbacks)
        for _ in range(3):
            with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
                loss = model(paddle.ones([2, 4])).square().sum()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
        return loops.state(optimizer)

    try:
        assert_close(run([NpuFlattenCallback()]), run([]))
    finally:
        paddle.amp.auto_cast.__globals__["amp_global_state"]().use_master_grad = False


def test_an_interrupted_run_frees_its_memory(npu, tmp_path):
    def interrupt(**_):
        raise KeyboardInterrupt

    emu.reset_peak()
    before = emu.live_bytes()
    with contextlib.suppress(KeyboardInterrupt):
        train(tmp_path, callbacks=[Calls(on_step_end=interrupt)], flatten_param_grads=True, trainer_class=StockTrainer)
    emu.reset_peak()
    assert emu.live_bytes() - before < 10_000
