"""Models that write to their weights, keep views of them, are recurrent, are exported or serve a second thread."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp.trainer import Trainer as StockTrainer

import trainer_plugins
from tests import emulated_device as emu
from tests.support import Calls, array, assert_close, llama, train, weights
from tests.support.streaming import STREAMED, Block, Network, hosted, trained
from trainer_plugins.hooks import absence, turns

pytestmark = pytest.mark.usefixtures("lazy_device")
WEIGHTS = {"offload_parameters": True, "optimizer_bucket_mb": 0.02}


class Writing(Block):
    def __init__(self, write):
        super().__init__()
        self.register_buffer("queue", paddle.randn([128, 64]))
        self.write, self.listed = write, [self.second.weight]

    def forward(self, hidden):
        with paddle.no_grad():
            self.write(self, hidden.detach().reshape([-1, 64])[:8])
        return super().forward(hidden) + nn.functional.softmax(hidden @ self.queue.clone().t()) @ self.queue.clone()


WRITES = {
    "copy_ to a view": lambda block, rows: block.queue[:8].copy_(rows, False),
    "set_value of a view": lambda block, rows: block.queue[:8].set_value(rows),
    "out=": lambda block, rows: paddle.add(block.queue * 0.9, rows.mean(0), out=block.queue),
    "a weight's row": lambda block, rows: block.first.weight[0].copy_(rows[0] * 0, False),
    "a function's view": lambda block, rows: paddle.reshape(block.first.weight, [-1])[:64].copy_(rows[0], False),
    "a listed weight": lambda block, rows: paddle.flatten(block.listed[0])[:64].copy_(rows[0], False),
    "one of parameters()": lambda block, rows: paddle.flatten(block.parameters()[0])[:64].copy_(rows[0], False),
}


@pytest.mark.parametrize("how", WRITES)
def test_a_write_in_forward_lasts(tmp_path, how):
    model = partial(Network, partial(Writing, WRITES[how]))
    expected = trained(tmp_path, model, trainer_class=StockTrainer, gradient_accumulation_steps=2)
    assert_close(trained(tmp_path, model, **WEIGHTS, gradient_accumulation_steps=2), expected)


class Viewing(Block):
    def __init__(self, view):
        super().__init__()
        self.views = [view(self.first.weight)]

    def forward(self, hidden):
        return super().forward(hidden) + hidden[..., : len(self.views[0])] @ self.views[0]


@pytest.mark.parametrize("view", [lambda weight: weight[:32].detach(), lambda weight: weight.detach()])
def test_a_view_from_the_constructor_follows_its_weight(tmp_path, view):
    model = partial(Network, partial(Viewing, view))
    expected = trained(tmp_path, model, trainer_class=StockTrainer)
    for flags in (WEIGHTS, {"flatten_param_grads": True, "optimizer_bucket_mb": 1}, {"offload_auto": True}):
        for build in (model, hosted(model)):
            assert_close(trained(tmp_path, build, **flags), expected)


class Recurrent(nn.Layer):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(64, 64, num_layers=2)

    def forward(self, hidden):
        return self.cell(hidden)[0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.SimpleRNN])
def test_recurrent_layers(tmp_path, kind):
    model = partial(Network, partial(Recurrent, kind))
    gc.collect()
    before, built = emu.live_bytes(), hosted(model)()
    assert all(absence.is_absent(param) for param in built.parameters() if param.ndim > 1)
    assert emu.live_bytes() - before < 64 * 64 * 4 * 2
    expected = trained(tmp_path, model, trainer_class=StockTrainer)
    for build in (model, hosted(model)):
        assert_close(trained(tmp_path, build, **WEIGHTS), expected)


class Direct(Network):
    def run(self, block, hidden):
        return block.forward(hidden)


@pytest.mark.parametrize("block", [Block, partial(nn.TransformerEncoderLayer, 64, 2, 64, dropout=0.0)])
def test_blocks_whose_forward_is_called_directly(tmp_path, block):
    def peak(layers):
        gc.collect()
        emu.reset_peak()
        before = emu.live_bytes()
        found = trained(tmp_path, hosted(partial(Direct, block, layers)), **STREAMED, optimizer_bucket_mb=0.02)
        return found, emu.peak_bytes() - before

    (found, few), (_, many) = peak(4), peak(12)
    assert_close(found, trained(tmp_path, partial(Direct, block, 4), trainer_class=StockTrainer))
    assert many - few < 8 * 64 * 64 * 4  # one matrix of each further block


@pytest.mark.parametrize("compiled", [False, True])
def test_an_export_needs_no_room_for_the_weights(tmp_path, compiled):
    def build():
        paddle.seed(7)
        return nn.Sequential(nn.Embedding(512, 128), *(nn.Linear(128, 128) for _ in range(8)))

    ids, spec = paddle.arange(8).reshape([2, 4]), [paddle.static.InputSpec([None, None], "int64")]
    model = build()
    _, optimizer = trainer_plugins.offload(
        model, paddle.optimizer.AdamW(parameters=model.parameters()), parameters=True
    )
    model(ids).mean().backward()
    optimizer.step()
    model.eval()
    expected = array(model(ids))
    emu.reset_peak()
    before = emu.live_bytes()
    exported = paddle.jit.to_static(model, input_spec=spec, full_graph=True) if compiled else model
    paddle.jit.save(exported, str(tmp_path / "model"), input_spec=spec)
    assert emu.peak_bytes() - before < 2 * 128 * 128 * 4
    np.testing.assert_allclose(array(paddle.jit.load(str(tmp_path / "model"))(ids)), expected, atol=1e-6)
    np.testing.assert_allclose(array(model(ids)), expected, atol=1e-6)


def test_another_model_loads_the_state_dict():
    streamed, plain = hosted(llama)(), llama(seed=1)
    plain.set_state_dict(streamed.state_dict())
    assert_close(weights(plain), weights(llama()), 0)


@pytest.mark.parametrize("flags", [WEIGHTS, STREAMED], ids=str)
def test_a_second_thread_reads_and_evaluates(tmp_path, flags):
    def serve(model):
        ids = paddle.ones([2, 24], "int64")
        try:
            while not done.wait(0.001):
                seen.append([float(model(ids, ids)[0]), *(param.numpy().sum() for param in model.parameters())])
                seen.append([float(paddle.norm(model.blocks[1].first.weight))])
        except Exception as error:
            errors.append(error)

    def start(model, state, **_):
        if state.global_step == 1:
            threads.append(threading.Thread(target=serve, args=[model]))
            threads[0].start()

    done, threads, seen, errors = threading.Event(), [], [], []
    try:
        found = trained(tmp_path, Network, callbacks=[Calls(on_step_end=start)], max_steps=12, **flags)
    finally:
        done.set()
        threads[0].join()
    assert not errors
    assert seen
    assert np.isfinite(np.concatenate(seen)).all()
    assert_close(found, trained(tmp_path, Network, trainer_class=StockTrainer, max_steps=12))


def test_a_pass_that_waits_for_another_thread_stops(monkeypatch):
    class Spread(Network):
        def run(self, block, hidden):
            with ThreadPoolExecutor() as pool:
                return pool.submit(block, hidden).result()

    monkeypatch.setattr(turns, "_LOOK_SECONDS", 0.01)
    ids = paddle.ones([2, 4], "int64")
    with pytest.raises(RuntimeError, match="call the layers from one"):
        hosted(Spread)()(ids, ids)


def test_a_looked_up_table_goes_with_its_trainer(tmp_path):
    gc.collect()
    earlier, before = set(threading.enumerate()), emu.live_bytes()
    trainer = train(tmp_path, model=Network, max_steps=2, offload_parameters=True)  # the table exceeds a bucket
    workers = [thread for thread in set(threading.enumerate()) - earlier if "trainer_plugins_worker" in thread.name]
    remains = [weakref.ref(trainer.model.embedding), weakref.ref(trainer.optimizer)]
    del trainer
    for _ in range(2):
        gc.collect()
    assert [found() for found in remains] == [None, None]
    assert emu.live_bytes() - before < 4096
    for thread in workers:
        thread.join(5)
    assert {thread.is_alive() for thread in workers} == {False}
