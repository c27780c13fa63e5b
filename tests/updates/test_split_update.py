"""An update in two passes gives the bits of one, whatever other code does while the state is being written back."""

import os
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
import paddle
import pytest

from tests.support import Calls, array, assert_close, make_trainer, outcome, state, weights
from tests.support.streaming import Network
from trainer_plugins import OffloadCallback
from trainer_plugins.gradients.host_sums import HostSums
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Layout
from trainer_plugins.training.run import run_of
from trainer_plugins.updates import splitting
from trainer_plugins.updates.adam import AdamKernel

pytestmark = pytest.mark.usefixtures("lazy_device")
JOB = {
    "bf16": True,
    "fp16_opt_level": "O2",
    "offload_parameters": True,
    "optimizer_bucket_mb": 0.01,  # the table is looked up on the host, and a matrix is two buckets
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
}
PATIENCE = 20  # seconds, after which a wait has failed


@pytest.fixture
def written(monkeypatch):
    """The blocks whose state has been written back, in order. That is slow, so code that does not wait overtakes it."""
    write, blocks = AdamKernel.write_state, []

    def slowly(kernel, rows, *args):
        time.sleep(0.01)
        write(kernel, rows, *args)
        blocks.append(int(rows.block[0]))

    monkeypatch.setattr(AdamKernel, "write_state", slowly)
    return blocks


@pytest.fixture
def choose(monkeypatch):
    return lambda splits: monkeypatch.setattr(splitting.Splitting, "begin_update", lambda *_: splits)


@pytest.fixture
def compare(choose, written):
    def compare(work):
        choose(False)
        expected = work()
        assert not written
        choose(True)
        assert_close(work(), expected, 0)
        assert written

    return compare


def trained(folder, act=lambda _: {}, **flags):
    """The outcome, and what `act` has seen after the second step."""

    def after_step(state, **_):
        if state.global_step == 2:
            seen.update({f"seen {name}": value for name, value in (act(trainer) or {}).items()})

    seen = {}
    trainer = make_trainer(folder, **{"model": Network, "callbacks": [Calls(on_step_end=after_step)]} | JOB | flags)
    with suppress(InterruptedError):
        trainer.train()
    return outcome(trainer) | seen


class Alternating(Network):
    """Each block gets no gradient in every other pass, so its sums are filled with zeros."""

    passes = 0

    def run(self, block, hidden):
        self.passes += block is self.blocks[0]
        return block(hidden) if block is self.blocks[self.passes % 2] else hidden


MODES = {
    "accumulating": {},
    "one micro-batch": {"gradient_accumulation_steps": 1},
    "joined gradients": {"optimizer_bucket_mb": 0.1},
    "idle blocks": {"model": Alternating, "gradient_accumulation_steps": 1, "max_steps": 4},
    "fp16": {"bf16": False, "fp16": True, "scale_loss": 64},
    "master gradients": {"amp_master_grad": True},
}


@pytest.mark.parametrize("mode", MODES)
def test_training(tmp_path, compare, mode):
    compare(partial(trained, tmp_path, **MODES[mode]))


def read_tables(trainer):
    return {name: array(master) for name, master in trainer.optimizer._master_weights.items()}


def edit_weight(trainer):
    weight = trainer.model.blocks[0].first.weight
    before = array(weight)
    weight.set_value(paddle.zeros(weight.shape, weight.dtype))
    return {"weight": before}


def load_state(trainer):
    trainer.optimizer.set_state_dict(trainer.optimizer.state_dict())


def change_layout(trainer):
    trainer.model.blocks[0].first.weight.stop_gradient = True
    run_of(trainer.optimizer).release_model()


def interrupt(_):
    raise InterruptedError


ACTS = {
    "state dict": lambda trainer: state(trainer.optimizer),
    "evaluation": lambda trainer: {"loss": np.array(trainer.evaluate()["eval_loss"])},
    **{act.__name__: act for act in (read_tables, edit_weight, load_state, change_layout, interrupt)},
}


@pytest.mark.parametrize("act", ACTS)
def test_code_between_the_two_passes(tmp_path, compare, act):
    compare(partial(trained, tmp_path, ACTS[act]))


def test_a_checkpoint(tmp_path, compare):
    def resumed():
        trained(tmp_path, save_strategy="steps", save_steps=2)
        trainer = make_trainer(tmp_path, Network, **JOB)
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        return outcome(trainer)

    compare(resumed)


def test_a_fork_waits_for_the_write_back(tmp_path, choose, written):
    def fork(trainer):
        if not (child := os.fork()):
            os._exit(0)
        at_fork = len(written)
        os.waitpid(child, 0)
        state(trainer.optimizer)
        assert at_fork == len(written) > 0

    choose(True)
    trained(tmp_path, fork)


def plain_loop(after_step):
    paddle.utils.unique_name.switch()
    model = Network()
    optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())
    model, optimizer = paddle.amp.decorate(model, optimizer, level="O2", dtype="bfloat16")
    OffloadCallback(parameters=True).on_train_begin(None, None, None, model=model, optimizer=optimizer)
    for step in range(3):
        ids = paddle.arange(step, step + 8).reshape([2, 4])
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            (loss,) = model(ids, ids)
        loss.backward()
        optimizer.step()
        after_step(model.blocks[0].first.weight, optimizer)
    return weights(model) | state(optimizer)


AFTER_STEP = {
    "never cleared": lambda weight, optimizer: None,
    "edited": paddle.no_grad()(lambda weight, optimizer: weight.grad.zero_()),
    "cleared alone": lambda weight, optimizer: weight.clear_gradient(),
    "stepped again": lambda weight, optimizer: (optimizer.step(), optimizer.clear_grad(set_to_zero=False)),
}


@pytest.mark.parametrize("act", AFTER_STEP)
def test_gradients_that_outlast_their_step(compare, act):
    compare(partial(plain_loop, AFTER_STEP[act]))


def test_the_last_layer_is_summed_before_the_first_is_written_back(tmp_path, choose, written, monkeypatch):
    def write_state(kernel, rows, *args):
        if rows.block[0] == 0:
            waits.append(measured.wait(PATIENCE))
        write(kernel, rows, *args)

    def note_squares(sums, *args):
        note(sums, *args)
        if written:
            measured.set()

    write, note, measured, waits = AdamKernel.write_state, HostSums._note_squares, threading.Event(), []
    monkeypatch.setattr(AdamKernel, "write_state", write_state)
    monkeypatch.setattr(HostSums, "_note_squares", note_squares)
    choose(True)
    trained(tmp_path, max_steps=2)
    assert set(waits) == {True}
    assert written[-1] == 0


def test_a_failure_in_the_write_back_arrives(tmp_path, choose, monkeypatch):
    monkeypatch.setattr(AdamKernel, "write_state", lambda *_: 1 / 0)
    choose(True)
    with pytest.raises(ZeroDivisionError):
        trained(tmp_path)


@pytest.mark.parametrize("kind", ["fp32", "compact", "disk"])
def test_what_cannot_be_split(tmp_path, choose, written, kind):
    flags = {"fp32": {"bf16": False}, "compact": {"offload_state_bits": 8}, "disk": {"offload_dir": str(tmp_path)}}
    choose(True)
    trained(tmp_path, **flags[kind])
    assert not written


@pytest.mark.parametrize(
    ("forward", "backward", "writing", "expected"),
    [
        pytest.param(0.55, 0.75, 0.50, True, id="the forward pass waited for the update"),
        pytest.param(0.35, 0.75, 0.53, True, id="the same job, split"),
        pytest.param(2.00, 6.00, 0.50, False, id="the forward pass covers it"),
        pytest.param(0.51, 0.10, 0.50, False, id="the backward pass is short"),
        pytest.param(0.31, 0.55, 0.53, False, id="the backward pass waited for the write-back"),
    ],
)
def test_the_choice(forward, backward, writing, expected):
    assert splitting.gains(forward=forward, backward=backward, writing=writing) is expected


@pytest.mark.parametrize(("promised", "passes", "expected"), [(4, 1, True), (1, 1, False), (4, 4, False)])
def test_the_choice_before_anything_is_timed(promised, passes, expected):
    layout = Layout([64, 64], 64)
    sums = HostSums(layout, "float32", "bfloat16", Link(1024), whole=True, measures=False)
    for place in layout.places * passes:
        sums.add(place, paddle.ones([64]))
    sums.finish()
    assert splitting.Splitting(accumulates=promised > 1).begin_update(sums.take_arrivals()) is expected
