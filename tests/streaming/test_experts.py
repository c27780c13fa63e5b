"""Only the experts that a step uses come to the device, a few at a time, and training equals the stock trainer's."""

import gc
from contextlib import ExitStack
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp.trainer import Trainer as StockTrainer

from tests import emulated_device as emu
from tests.support import Calls, array, assert_close
from tests.support.bases import rounded
from tests.support.experts import EXPERT_BYTES, LAYERS, WIDTH, JoinedList, JoinedStack, Listed, Mixture, Stacked, chosen
from tests.support.orders import LAYER_BY_LAYER, accumulated, assert_same_training, rows
from tests.support.streaming import hosted
from trainer_plugins import on_host

pytestmark = pytest.mark.usefixtures("gapless_device")
MIB = 2**20
JOB = {"max_steps": 3, "optimizer_bucket_mb": 1 / 8}
OURS = {"offload_parameters": True}


def run(folder, model, micro_batches=1, tokens=24, extra=(), **flags):
    """Returns the training, its device peak, and the bytes of the experts that its last step has chosen.

    While our trainer trains, the card has 3 MiB. A layer of 64 experts has 8, and each of its two stacks 4.
    """

    def shrink(_):
        if "trainer_class" not in flags:
            gc.collect()
            card.enter_context(emu.capped(emu.release_cache() + 3 * MIB))

    peaks, data, card = [], rows([tokens] * 3 * micro_batches), ExitStack()
    watch = Calls(
        on_step_begin=lambda **_: emu.reset_peak(),
        on_step_end=lambda **_: peaks.append(emu.peak_bytes() - emu.live_bytes()),
        on_train_end=lambda **_: card.close(),
    )
    with card:
        found = accumulated(
            folder, model, data, [watch, *extra], shrink, gradient_accumulation_steps=micro_batches, **JOB | flags
        )
    ids, count = [row["input_ids"] for row in data[-micro_batches:]], found.trainer.model.count
    return found, max(peaks), sum(len(set(chosen(ids, count, layer))) for layer in range(LAYERS)) * EXPERT_BYTES


@pytest.mark.parametrize("kind", [Listed, Stacked])
@pytest.mark.parametrize(("micro_batches", "options"), [(1, {"frozen": True, "reentrant": False}), (4, {})])
def test_bytes_and_peak(tmp_path, kind, micro_batches, options):
    _, few, _ = run(tmp_path, partial(Mixture, kind, 8, **options), micro_batches, 12, **OURS)
    found, many, used = run(tmp_path, partial(Mixture, kind, 64, **options), micro_batches, 12, **OURS)
    passes = 2 + ("reentrant" in options)
    sent = found.traffic[-1]["h2d_bytes"] / (passes * used)
    print(f"{kind.__name__}, {micro_batches} {options}: up over needed {sent:.2f}, peak of 64 over 8 {many / few:.2f}")
    assert used < 0.6 * LAYERS * 64 * EXPERT_BYTES
    assert sent <= 1.2
    assert many <= 1.2 * few
    if micro_batches > 1:
        assert found.traffic[-1]["d2h_bytes"] <= 2.4 * used  # their gradients, and the search for writes to them


@pytest.mark.usefixtures("lazy_device")
@pytest.mark.parametrize("kind", [Listed, Stacked])
@pytest.mark.parametrize(
    ("options", "job", "flags"),
    [
        ({}, {"release_grads": True}, {"offload_activations": True}),
        ({"reentrant": False}, {"micro_batches": 3}, {"offload_activations": True}),
        ({"reentrant": True}, {"micro_batches": 2}, {"offload_dir": "scratch"}),
        ({"frozen": True}, {"micro_batches": 3}, {"offload_dir": "scratch"}),
    ],
)
def test_as_stock(tmp_path, monkeypatch, kind, options, job, flags):
    """With four tokens, most experts are idle in a step, and some in all."""
    monkeypatch.chdir(tmp_path)
    train = partial(run, tmp_path, partial(Mixture, kind, 16, **options), tokens=4, **job)
    found, _, used = train(**OURS, **flags)
    assert_same_training(found, train(trainer_class=StockTrainer)[0])
    assert found.traffic[-1]["h2d_bytes"] <= 1.2 * (2 + ("reentrant" in options)) * used
    assert any(LAYER_BY_LAYER in line for line in found.said) == ("micro_batches" in job)


def with_rounded_experts(model, bits):
    for name, param in model.named_parameters():
        if "routed" in name:
            param.set_value(rounded(array(param), "float32", bits))
    return model


@pytest.mark.usefixtures("lazy_device")
@pytest.mark.parametrize(
    ("kind", "bits", "flags"),
    [(Listed, 4, {}), (Stacked, 8, {}), (Stacked, 4, {"offload_dir": "scratch"})],
)
def test_only_the_codes_of_the_chosen_come_up(tmp_path, monkeypatch, kind, bits, flags):
    monkeypatch.chdir(tmp_path)
    model, train = partial(Mixture, kind, 16, frozen=True), partial(run, tmp_path, tokens=6)
    found, _, used = train(model, offload_frozen_bits=bits, **OURS, **flags)
    expected = train(lambda: with_rounded_experts(model(), bits), trainer_class=StockTrainer)[0]
    originals = {name: array(param) for name, param in model().named_parameters() if "routed" in name}
    assert_close(found.values, expected.values | originals)
    others = 4 * WIDTH * WIDTH * 4
    assert found.traffic[-1]["h2d_bytes"] <= 1.2 * 2 * (used * (bits + 1) / 32 + others)


class Uneven(Stacked):
    """Its experts begin in the middle of a block of codes."""

    def __init__(self, count):
        super().__init__(count, inner=5, width=7)

    def one(self, tokens, number):
        return paddle.tile(super().one(tokens[:, :7], number), [1, 10])[:, :WIDTH]


def test_experts_that_share_a_block_of_codes(tmp_path):
    model = partial(Mixture, Uneven, 5, frozen=True)
    found = run(tmp_path, model, offload_frozen_bits=4, **OURS)[0]
    expected = run(tmp_path, lambda: with_rounded_experts(model(), 4), trainer_class=StockTrainer)[0]
    np.testing.assert_allclose(found.losses, expected.losses, rtol=1e-6)


class Whole(Stacked):
    def one(self, tokens, number):
        return super().one(tokens, number) + paddle.matmul(tokens, self.up).mean()


@pytest.mark.parametrize("kind", [JoinedList, JoinedStack])
def test_a_step_that_uses_more_experts_of_a_layer_than_the_card_holds(tmp_path, kind):
    train = partial(run, tmp_path, partial(Mixture, kind, 64), tokens=48, max_steps=1)
    found, _, used = train(**OURS)
    assert used > LAYERS * 3 * MIB
    assert_same_training(found, train(trainer_class=StockTrainer)[0])


def test_such_a_stack_cannot_be_used_whole_nor_drawn(tmp_path):
    with pytest.raises(MemoryError, match=r"no room for .* of 4\.00 MiB.* Loop over the experts"):
        run(tmp_path, partial(Mixture, Whole, 64), **OURS)
    with emu.capped(emu.release_cache() + 3 * MIB), pytest.raises(MemoryError, match="Stacked alone needs"), on_host():
        Stacked(64)


class Scaling(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, tokens, weight):
        context.save_for_backward(tokens, weight)
        return tokens @ weight

    @staticmethod
    def backward(context, gradient):
        tokens, weight = context.saved_tensor()
        return gradient @ weight.T, tokens.T @ gradient


class Indexing(nn.Layer):
    def __init__(self):
        paddle.seed(3)
        super().__init__()
        self.weight = self.create_parameter([32, 32, 32])

    def forward(self, tokens, case):
        return getattr(self, case)(tokens)

    def scalar_tensor(self, tokens):
        return tokens @ self.weight[paddle.full([], 2, "int64")]

    def tensor_of_one(self, tokens):
        first, second = (self.weight[paddle.full([1], number, "int32")] for number in (2, 3))
        return tokens @ first @ second @ self.weight[paddle.full([1], 2, "int32")]

    def numpy_and_negative(self, tokens):
        return tokens @ self.weight[np.int64(-1)] * self.weight.shape[0]

    def part_of_one(self, tokens):
        return tokens @ self.weight[1, :, 3:9] @ self.weight[2][:, 1:7].T

    def variable(self, tokens):
        weight = self.weight
        return tokens @ weight[1] @ weight[1].T

    def py_layer(self, tokens):
        return Scaling.apply(tokens, self.weight[4])

    def written(self, tokens):
        with paddle.no_grad():
            self.weight[1].scale_(2.0)
            self.weight[2].copy_(paddle.ones([32, 32]), True)
        return tokens @ self.weight[3] @ self.weight[1] @ self.weight[2]

    def whole_by_operator(self, tokens):
        weight = self.weight
        return tokens @ weight[1] + paddle.matmul(tokens, weight).sum(0)

    def whole_by_index(self, tokens):
        return tokens @ self.weight[1] + (tokens @ self.weight[paddle.to_tensor([1, 5])] + self.weight[1:3, 0, None])

    def whole_written_between(self, tokens):
        with paddle.no_grad():
            first = self.weight[1]
            self.weight[1] = 2 * first
        return tokens @ self.weight[1]

    def out_of_range(self, tokens):
        return self.weight[32]

    def written_late(self, tokens):
        result = tokens @ self.weight[1]
        with paddle.no_grad():
            self.weight[1].scale_(2.0)
        return result

    def written_copy(self, tokens):
        with paddle.no_grad():
            return self.weight[paddle.full([1], 2, "int64")].scale_(2.0).sum() + tokens @ self.weight[3]


def passes(layer, case):
    """Twice through one graph, and the bytes that went up the first time."""
    tokens = paddle.linspace(-1, 1, 96).reshape([3, 32])
    tokens.stop_gradient = False
    emu.reset_counters()
    loss = layer(tokens, case).sin().sum()
    loss.backward(retain_graph=case != "py_layer")
    sent = emu.counters()["h2d_bytes"]
    found = {} if case == "py_layer" else dict(enumerate(paddle.grad(loss, [tokens, layer.weight])))
    found |= {"loss": loss, "tokens": tokens.grad, "gradient": layer.weight.grad, "weight": layer.weight}
    return {name: array(value) for name, value in found.items()}, sent


CASES = [name for name in vars(Indexing) if not name.startswith(("_", "forward", "out_of", "written_"))]


@pytest.mark.parametrize("case", CASES)
def test_ways_to_index(case):
    layer = hosted(Indexing)()
    found, sent = passes(layer, case)
    assert_close(found, passes(Indexing(), case)[0])
    assert (sent >= 32**3 * 4) == case.startswith("whole")


def test_bad_indexing():
    layer, tokens = hosted(Indexing)(), paddle.ones([3, 32])
    with pytest.raises(IndexError):
        layer(tokens, "out_of_range")
    with pytest.raises(RuntimeError, match="clone it first"):
        layer(tokens, "written_copy")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        passes(hosted(Indexing)(), "written_late")


def test_a_hook_gets_the_whole_gradient(tmp_path):
    def model():
        network = Mixture(Stacked, 4)
        network.blocks[0].routed.up.register_hook(lambda gradient: gradient / (gradient.norm() + 1))
        return network

    assert_same_training(run(tmp_path, model, **OURS)[0], run(tmp_path, model, trainer_class=StockTrainer)[0])


def test_half_precision(tmp_path):
    train = partial(
        run, tmp_path, partial(Mixture, Stacked, 8), 2, bf16=True, fp16_opt_level="O2", amp_master_grad=True
    )
    np.testing.assert_allclose(train(**OURS)[0].losses, train(trainer_class=StockTrainer)[0].losses, rtol=1e-3)


def test_paddle_grad_does_not_take_a_huge_stack_for_unused(tmp_path):
    def differentiate(model, **_):
        ids = paddle.ones([1, 4], "int64")
        paddle.grad(model(ids, ids), model.blocks[0].routed.parameters(), allow_unused=True)

    with pytest.raises(MemoryError, match=r"Use backward"):
        run(tmp_path, partial(Mixture, Stacked, 64), extra=[Calls(on_step_end=differentiate)], **OURS)
