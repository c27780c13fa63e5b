"""What one more streamed layer costs: in Python, in copies, and in memory on the device and the host."""

import gc
import sys
import tracemalloc
from collections import Counter
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp.trainer import Trainer as StockTrainer

import trainer_plugins
from tests import emulated_device as emu
from tests.support import SMALL, Calls, Tokens, assert_close, llama, make_trainer
from tests.support.streaming import STREAMED, Network, hosted, trained

pytestmark = pytest.mark.usefixtures("npu")
MIB = 2**20


def of_a_step(folder, layers, **flags):
    """The calls of Python functions on this thread, by file, and the device's counters, in the third step."""

    def count(frame, event, _):
        if event == "call":
            found[frame.f_code.co_filename] += 1

    def begin(state, **_):
        if state.global_step == 2:
            emu.reset_counters()
            sys.setprofile(count)

    def end(state, **_):
        sys.setprofile(None)
        found["copies"] = emu.counters()["h2d_copies"] + emu.counters()["d2h_copies"]

    found, model = Counter(), partial(llama, SMALL | {"num_hidden_layers": layers})
    trainer = make_trainer(folder, model, [Calls(on_step_begin=begin, on_step_end=end)], max_steps=3, **flags)
    batch = {key: paddle.to_tensor(row[None]) for key, row in Tokens()[0].items()}
    trainer.get_train_dataloader = lambda: [batch] * 3  # a loader's thread would upload batches at any time
    trainer.train()
    return found


def of_a_layer(folder, **flags):
    few, many = (of_a_step(folder, layers, optimizer_bucket_mb=32, **flags) for layers in (3, 5))
    return Counter({key: (many[key] - few[key]) / 2 for key in many})


@pytest.mark.parametrize("precision", [{}, {"bf16": True, "fp16_opt_level": "O2"}], ids=["fp32", "bf16"])
def test_python_calls_and_copies(tmp_path, precision):
    ours = of_a_layer(tmp_path, offload_parameters=True, **precision)
    stock = of_a_layer(tmp_path, trainer_class=StockTrainer, **precision)
    copies, _ = ours.pop("copies"), stock.pop("copies")
    print(precision, "calls", ours.total(), "stock's", stock.total(), "copies", copies)
    assert ours.total() - stock.total() <= 600
    assert 3 <= copies <= 5
    assert not [file for file in +ours if file.endswith(("callers.py", "borrowed_weights.py"))]


class PackedExperts(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate, self.weight = nn.Linear(64, 16), self.create_parameter([16, 64, 64])

    def forward(self, hidden):
        shares = nn.functional.softmax(self.gate(hidden)[0, 0])
        return hidden + sum(shares[e] * (hidden @ self.weight[e] @ self.weight[e].T).tanh() for e in (3, 7))


def with_peak(folder, model, **flags):
    gc.collect()
    emu.reset_peak()
    before = emu.live_bytes()
    return trained(folder, hosted(model), optimizer_bucket_mb=0.25, **flags), emu.peak_bytes() - before


def test_a_stacked_parameter_that_is_indexed_leaves(tmp_path):
    few, many = (partial(Network, PackedExperts, layers) for layers in (4, 12))
    expected = trained(tmp_path, few, trainer_class=StockTrainer)
    (found, low), (_, high) = with_peak(tmp_path, few, **STREAMED), with_peak(tmp_path, many, **STREAMED)
    print("packed experts, 12 layers over 4:", high / low)
    assert_close(found, expected)
    assert high <= 1.1 * low
    # Without offloaded activations those grow, but no layer leaves its 256 KiB of weights behind.
    (found, low), (_, high) = (with_peak(tmp_path, model, offload_parameters=True) for model in (few, many))
    assert_close(found, expected)
    assert high - low < 8 * (128 << 10)


def test_code_that_keeps_one_weight_of_each_block_pays_for_those():
    model = hosted(partial(llama, SMALL))()
    trainer_plugins.offload(model, paddle.optimizer.SGD(parameters=model.parameters()), parameters=True)
    before = emu.live_bytes()
    kept = [layer.self_attn.q_proj.weight for layer in model.llama.layers]
    assert emu.live_bytes() - before < 3.1 * MIB + len(kept) * MIB / 4  # and for the first block
    ids = paddle.ones([1, 4], "int64")
    assert float(model(ids, labels=ids)[0]) == float(llama(SMALL)(ids, labels=ids)[0])


class Growing(Tokens):
    def __init__(self, lengths):
        self.rows = [Tokens(1, length)[0] for length in lengths]

    def __getitem__(self, index):
        return self.rows[index]


def test_host_buffers_for_activations_serve_every_length(tmp_path):
    def host_bytes(lengths):
        def note(**_):
            only_arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
            held.append(sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(only_arrays).traces))

        held, model = [], partial(llama, SMALL | {"num_hidden_layers": 2}, max_position_embeddings=512)
        job = {"offload_activations": True, "max_steps": len(lengths), "optimizer_bucket_mb": 0.25}
        trainer = make_trainer(tmp_path, model, [Calls(on_step_end=note)], **job)
        trainer.train_dataset = Growing(lengths)
        tracemalloc.start()
        try:
            trainer.train()
        finally:
            tracemalloc.stop()
        return max(held)

    growing, longest = host_bytes([64, 128, 256, 384, 512]), host_bytes([512])
    print("host MiB as lengths grow, and for the longest:", growing / MIB, longest / MIB)
    assert 16 * MIB < growing <= 1.25 * longest
