"""Runs with accumulation, and what they show of the order in which their micro-batches ran."""

import logging
from typing import NamedTuple

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel

from tests import emulated_device as emu
from tests.support import Calls, assert_close, llama, make_trainer, outcome
from tests.support.streaming import hosted

LAYER_BY_LAYER = "run layer by layer"


class Trained(NamedTuple):
    values: dict
    losses: list
    traffic: list  # the emulated device's counters, for each step
    said: list  # the log's lines about the order
    next_draw: float
    trainer: object


def rows(lengths):
    random = np.random.default_rng(0)
    found = [random.integers(2, 64, length + 1) for length in lengths]
    return [{"input_ids": row[:-1], "labels": row[1:]} for row in found]


def lora(size, dropout=0.0, **config):
    targets = [".*q_proj.*", ".*down_proj.*"]
    settings = LoRAConfig(target_modules=targets, r=3, lora_dropout=dropout, dtype=paddle.get_default_dtype())
    model = LoRAModel(llama(size, **config), settings)
    model.mark_only_lora_as_trainable()
    return model


def accumulated(folder, model, data, callbacks=(), prepare=lambda trainer: None, **flags):
    def end_step(**_):
        traffic.append(emu.counters())
        emu.reset_counters()

    paddle.distributed.fleet.meta_parallel.get_rng_state_tracker().reset()
    losses, traffic, said, listener = [], [], [], logging.Handler()
    listener.emit = lambda record: said.append(record.getMessage()) if "micro-batches" in record.getMessage() else None
    watch = Calls(
        on_step_end=end_step, on_log=lambda logs, **_: losses.append(logs.get("loss", logs.get("train_loss")))
    )
    job = {"gradient_accumulation_steps": 4, "max_steps": 3, "adam_epsilon": 1e-3, "logging_steps": 1, **flags}
    trainer = make_trainer(
        folder, hosted(model) if flags.get("offload_parameters") else model, [watch, *callbacks], **job
    )
    trainer.train_dataset = data
    prepare(trainer)
    logging.getLogger("trainer_plugins").addHandler(listener)
    try:
        trainer.train()
    finally:
        logging.getLogger("trainer_plugins").removeHandler(listener)
    losses = [loss for loss in losses if loss is not None]
    return Trained(outcome(trainer), losses, traffic, said, float(paddle.rand([])), trainer)


def assert_same_training(found, expected, tolerance=1e-5):
    assert_close(found.values, expected.values, tolerance)
    np.testing.assert_allclose(found.losses, expected.losses, rtol=tolerance)
    assert found.next_draw == expected.next_draw
    assert found.trainer.state.consumed_samples == expected.trainer.state.consumed_samples
