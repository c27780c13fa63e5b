"""`--offload_optimizer` through the real trainer."""

import logging

import pytest
from paddlenlp.trainer import Trainer as StockTrainer

from tests import emulated_device as emu
from tests.support import Calls, assert_close, make_trainer, outcome, train, weights
from tests.support.settings import BF16, SETTINGS
from trainer_plugins import OffloadCallback
from trainer_plugins.foundation.log import size_text


@pytest.mark.parametrize("name", SETTINGS)
def test_training_is_stock(npu, tmp_path, name):
    flags, tolerance = SETTINGS[name]
    stock = train(tmp_path, trainer_class=StockTrainer, **flags)
    for update in ("host", "device"):
        with emu.lazy(2):
            ours = train(tmp_path, offload_optimizer=True, offload_update=update, **flags)
        assert_close(outcome(ours), outcome(stock), tolerance)
        assert ours.lr_scheduler.last_epoch == stock.lr_scheduler.last_epoch
    if "max_steps" in flags:
        assert 0 < stock.lr_scheduler.last_epoch < flags["max_steps"]  # some steps overflowed, and some did not


@pytest.mark.parametrize("optim", ["adamw_mini", "adamw_custom", "adamw_16bit_moment"])
@pytest.mark.parametrize("precision", [{}, BF16], ids=["fp32", "bf16"])
def test_each_optim_choice(npu, tmp_path, optim, precision):
    stock = train(tmp_path, optim=optim, **precision)
    assert_close(outcome(train(tmp_path, optim=optim, offload_optimizer=True, **precision)), outcome(stock))


def places(optimizer):
    saved = optimizer.state_dict()
    moments = {name: value for name, value in saved.items() if "moment" in name}
    return {name: value.place.is_cpu_place() for name, value in (moments | saved.get("master_weights", {})).items()}


def test_the_flag_reaches_the_stock_trainer_and_acts_once_with_its_callback(npu, tmp_path, caplog):
    expected = outcome(train(tmp_path))
    caplog.clear()
    with caplog.at_level(logging.INFO, "trainer_plugins"):
        ours = train(tmp_path, trainer_class=StockTrainer, offload_optimizer=True, callbacks=[OffloadCallback()])
    assert_close(outcome(ours), expected)
    assert set(places(ours.optimizer).values()) == {True}
    (line,) = [record.message for record in caplog.records if record.name == "trainer_plugins"]
    assert f"{size_text(8 * sum(value.size for value in weights(ours.model).values()))} of AdamW state lives" in line


def test_on_the_cpu_it_says_that_nothing_moves(tmp_path, caplog):
    expected = outcome(train(tmp_path))
    assert_close(outcome(train(tmp_path, offload_optimizer=True)), expected)
    assert "nothing to move" in caplog.text


def test_a_parameter_can_keep_its_state_on_the_device(npu, tmp_path):
    expected = outcome(train(tmp_path))
    trainer = make_trainer(tmp_path, offload_optimizer=True)
    kept = trainer.model.lm_head.weight
    kept.is_offload_opt = False
    trainer.train()
    assert_close(outcome(trainer), expected)
    on_device = {name for name, on_host in places(trainer.optimizer).items() if not on_host}
    assert on_device == {f"{kept.name}_moment1_0", f"{kept.name}_moment2_0"}


def test_a_second_train_and_the_best_model(npu, tmp_path):
    flags = {"evaluation_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    results = []
    for offload in (False, True):
        trainer = make_trainer(
            tmp_path / str(offload),
            offload_optimizer=offload,
            load_best_model_at_end=True,
            greater_is_better=True,
            lr_scheduler_type="constant",
            **flags,
        )
        params = trainer.model.parameters()
        trainer.train()
        trainer.train()
        assert all(a is b for a, b in zip(params, trainer.model.parameters(), strict=True))
        results.append(outcome(trainer))
    assert_close(*results)


@pytest.mark.parametrize("first", [True, False])
def test_other_callbacks_may_wrap_the_step(npu, tmp_path, first):
    calls = []

    def wrap(optimizer, **_):
        inner = optimizer.step
        optimizer.step = lambda: (calls.append(1), inner())

    callbacks = [Calls(on_train_begin=wrap), OffloadCallback()]
    ours = train(tmp_path, callbacks=callbacks if first else callbacks[::-1])
    assert len(calls) == 4
    assert set(places(ours.optimizer).values()) == {True}
    assert_close(outcome(ours), outcome(train(tmp_path)))


def test_other_trainers_are_not_affected(npu, tmp_path):
    train(tmp_path, offload_optimizer=True)
    other = train(tmp_path)
    assert set(places(other.optimizer).values()) == {False}
    assert "step" not in vars(other.optimizer)
