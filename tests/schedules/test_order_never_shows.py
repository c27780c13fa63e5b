"""Models, trainers and loaders whose result depends on the order. Each habit starts at once, or at a *rare* batch."""

import itertools
import random
import threading
from functools import partial

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy import random as numpys
from paddle import increment as count_up
from paddle import nn
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.distributed.fleet.utils import recompute

import trainer_plugins
from tests.support import Calls
from tests.support.orders import LAYER_BY_LAYER, accumulated, assert_same_training, rows
from tests.support.streaming import STREAMED, Block, Network
from trainer_plugins.gradients.taken_gradients import TakenGradients

pytestmark = pytest.mark.usefixtures("npu")
RARE = 1  # as a batch's first token
BOARD, latest = {}, 1.0


class Plain(Block):
    def forward(self, hidden, is_on):
        hidden = super().forward(hidden)
        return self.habit(hidden) if is_on else hidden

    def habit(self, hidden):
        return hidden


class Dropout(Plain):
    def habit(self, hidden):
        return nn.functional.dropout(hidden, 0.3)


class DropoutOfSomeTokens(Plain):
    def habit(self, hidden):
        count = 1 + int((hidden[0, :-1, 0] > 0).sum())
        return hidden + nn.functional.dropout(hidden[:, :count], 0.3).mean(1, keepdim=True)


class Noise(Plain):
    def habit(self, hidden):
        return hidden + 0.1 * paddle.randn(hidden.shape)


class PythonNoise(Plain):
    def habit(self, hidden):
        return hidden * (1 + 0.1 * random.random())


class NoiseByAnotherName(Plain):
    def habit(self, hidden):
        return hidden * (1 + 0.1 * numpys.rand())


class CountsByAnotherName(Plain):
    def habit(self, hidden):
        return hidden * (1 + 0.1 * count_up(BOARD["one"]).clone())


class TrackedDropout(Plain):
    def habit(self, hidden):
        with get_rng_state_tracker().rng_state("global_seed"):
            return nn.functional.dropout(hidden, 0.3)


class Increments(Plain):
    def habit(self, hidden):
        return hidden * (1 + 0.1 * paddle.increment(BOARD["one"]).clone())


class UnnamedBuffer(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean0", paddle.zeros([64]))

    def habit(self, hidden):
        mean = getattr(self, f"mean{hidden.ndim - 3}")
        mean[:] = 0.5 * mean + hidden.detach().mean([0, 1])
        return hidden + mean.clone()


class Statistics(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1D(64, data_format="NLC")

    def habit(self, hidden):
        return self.norm(hidden) + hidden + self.norm._mean


class Attribute(Plain):
    count = 0

    def habit(self, hidden):
        type(self).count += 1
        return hidden * (1 + 0.1 * (self.count % 3))


class Global(Plain):
    def habit(self, hidden):
        global latest
        before, latest = latest, 1 + 0.01 * hidden.shape[1]
        return hidden * before


class SharedDict(Plain):
    def habit(self, hidden):
        before, BOARD["factor"] = BOARD.get("factor", 1.0), 1 + 0.01 * hidden.shape[1]
        return hidden * before


class SharedList(Plain):
    def habit(self, hidden):
        BOARD["lengths"].append(hidden.shape[1])
        return hidden * (1 + 0.01 * sum(BOARD["lengths"][-2:]) / 16)


class SharedArray(Plain):
    def habit(self, hidden):
        BOARD["array"][0] = 0.5 * BOARD["array"][0] + 0.01 * hidden.shape[1]
        return hidden * (1 + float(BOARD["array"][0]))


class SharedTensor(Plain):
    def habit(self, hidden):
        before = BOARD["tensor"].clone()
        BOARD["tensor"][:] = hidden.detach().mean([0, 1])
        return hidden + before


class Iterator(Plain):
    def habit(self, hidden):
        return hidden * (1 + 0.1 * (next(BOARD["counter"]) % 3))


class _Doubled(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, hidden):
        context.factor = 2
        return hidden * context.factor

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor


class OwnOperator(Plain):
    def habit(self, hidden):
        return _Doubled.apply(hidden)


class _Counted(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, hidden):
        return hidden * 1

    @staticmethod
    def backward(context, gradient):
        BOARD["lengths"].append(gradient.shape[1])
        return gradient * (1 + 0.1 * (len(BOARD["lengths"]) % 3))


class InTheBackwardPass(Plain):
    def habit(self, hidden):
        return _Counted.apply(hidden)


class GradientHook(Plain):
    def __init__(self):
        super().__init__()
        self.first.weight.register_hook(lambda gradient: gradient.clip(-1e-3, 1e-3))


class Skipped(Plain):
    def forward(self, hidden, is_on):
        return hidden * 1 if is_on and hidden.shape[1] % 2 else super().forward(hidden, is_on)


class Unusual(Network):
    def __init__(self, blocks, *, is_late, reentrant):
        kinds = iter(blocks)
        super().__init__(lambda: next(kinds)(), len(blocks))
        self.is_late, self.reentrant = is_late, reentrant

    def forward(self, input_ids, labels):
        hidden, is_on = self.embedding(input_ids), not self.is_late or int(input_ids[0, 0]) == RARE
        for block in self.blocks:
            if self.reentrant is None or type(block) not in RECOMPUTABLE:
                hidden = block(hidden, is_on)
            else:
                hidden = recompute(block, hidden, is_on, use_reentrant=self.reentrant)
        return (nn.functional.cross_entropy(self.head(hidden), labels),)


RECOMPUTABLE = (Plain, Dropout, Noise, DropoutOfSomeTokens)


class ClipsEach(trainer_plugins.Trainer):
    def training_step(self, model, inputs):
        is_rare, loss = int(inputs["input_ids"][0, 0]) == RARE, super().training_step(model, inputs)
        if is_rare:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        return loss


class Repeats(trainer_plugins.Trainer):
    def training_step(self, model, inputs):
        for _ in range(1 + (int(inputs["input_ids"][0, 0]) == RARE)):
            loss = super().training_step(model, dict(inputs))
        return loss


class Remembers(trainer_plugins.Trainer):
    def training_step(self, model, inputs):
        is_rare, loss = int(inputs["input_ids"][0, 0]) == RARE, super().training_step(model, inputs)
        if is_rare:
            BOARD["lengths"].append(1)
        return loss

    def compute_loss(self, model, inputs):
        factor = 1 + len(BOARD["lengths"]) % 2
        return factor * super().compute_loss(model, inputs)


class Lends(trainer_plugins.Trainer):
    """It leaves no lasting change."""

    def compute_loss(self, model, inputs):
        BOARD["lengths"].extend([1] * (int(inputs["input_ids"][0, 0]) == RARE))
        loss = super().compute_loss(model, inputs) * (1 + len(BOARD["lengths"]))
        BOARD["lengths"].clear()
        return loss


class TellingLoader:
    """It runs on the trainer's thread, and tells the model of each rare batch."""

    def __init__(self, loader):
        self.batches = list(loader)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for batch in self.batches:
            if int(batch["input_ids"][0, 0]) == RARE:
                BOARD["told"] += 0.5
            yield dict(batch)


class Told(trainer_plugins.Trainer):
    def get_train_dataloader(self):
        return TellingLoader(super().get_train_dataloader())

    def compute_loss(self, model, inputs):
        return BOARD["told"] * super().compute_loss(model, inputs)


@paddle.no_grad()
def halving(model, **_):
    model.head.weight.grad.scale_(0.5)


BLOCKS = [Plain, Skipped, Dropout, DropoutOfSomeTokens, Noise, PythonNoise, Statistics, Attribute, Global, SharedDict]
BLOCKS += [SharedList, SharedArray, SharedTensor, Iterator, InTheBackwardPass, OwnOperator, GradientHook]
BLOCKS += [NoiseByAnotherName, CountsByAnotherName, TrackedDropout, Increments, UnnamedBuffer]
TRAINERS = {kind.__name__: {"trainer_class": kind} for kind in (ClipsEach, Repeats, Remembers, Lends, Told)}
TRAINERS["callback"] = {"callbacks": [Calls(on_substep_end=halving)]}


def compared(folder, blocks, rare, *, is_late, reentrant=None, flags=STREAMED, **job):
    def run(**flags):
        global latest
        BOARD.clear()
        BOARD.update(lengths=[], array=np.zeros(1), tensor=paddle.zeros([64]), one=paddle.zeros([1]), told=1.0)
        BOARD.update({"counter": itertools.count()} if Iterator in blocks else {})
        Attribute.count, latest = 0, 1.0
        return accumulated(folder, partial(Unusual, blocks, is_late=is_late, reentrant=reentrant), data, **job, **flags)

    data = rows([16, 9, 20, 13, 18, 7, 16, 21, 10, 15, 12, 19])
    for position in rare:
        data[position]["input_ids"][0] = RARE
    found = run(**flags)
    assert_same_training(found, run())
    return found.said


@pytest.mark.parametrize("is_late", [False, True], ids=["at once", "late"])
@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.__name__)
def test_each_habit_of_a_layer(tmp_path, block, is_late):
    said = compared(tmp_path, [block, Plain, block], [5, 6, 9], is_late=is_late)
    if block in (Plain, Skipped, OwnOperator) or (block is Dropout and not is_late):
        assert LAYER_BY_LAYER in said[-1]
    elif block not in (Dropout, DropoutOfSomeTokens, Noise):
        assert "one after the other" in said[-1]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_habit_of_a_trainer(tmp_path, trainer):
    assert "one after the other" in compared(tmp_path, [Plain] * 2, [6, 9], is_late=True, **TRAINERS[trainer])[-1]


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    blocks=st.lists(st.sampled_from(BLOCKS[:5] * 3 + BLOCKS[5:]), min_size=1, max_size=4),
    rare=st.sets(st.integers(0, 11), max_size=3),
    is_late=st.booleans(),
    reentrant=st.sampled_from([None, False, True]),
    trainer=st.sampled_from([{}] * 12 + list(TRAINERS.values())),
    flags=st.sampled_from([STREAMED, {"offload_parameters": True, "optimizer_bucket_mb": 1}]),
    count=st.integers(2, 5),
)
def test_any_mix_of_habits(tmp_path, blocks, rare, is_late, reentrant, trainer, flags, count):
    job = {"is_late": is_late, "reentrant": reentrant, "gradient_accumulation_steps": count, **trainer}
    compared(tmp_path, blocks, rare, flags=flags, **job)


def test_the_log_names_the_code_that_keeps_the_order(tmp_path):
    (line,) = compared(tmp_path, [Global], [], is_late=True)
    assert "Global.habit" in line or "because habit" in line
    assert "test_order_never_shows.py" in line and "sets the global latest" in line


class Reads(Plain):
    def habit(self, hidden):
        return hidden * BOARD["told"]


def test_another_thread_may_change_shared_state_in_a_backward_pass(tmp_path, monkeypatch):
    def send_round(gradients):
        if not BOARD["lengths"] and gradients._round.has_any():
            thread = threading.Thread(target=BOARD["lengths"].append, args=[1])
            thread.start()
            thread.join()
        original(gradients)

    original = TakenGradients.send_round
    monkeypatch.setattr(TakenGradients, "send_round", send_round)
    assert "one after the other" in compared(tmp_path, [Reads] * 2, [], is_late=False)[-1]


class Fails(Plain):
    def habit(self, hidden):
        raise KeyboardInterrupt if hidden.shape[1] == 16 else ValueError("a bad batch")


@pytest.mark.parametrize(("rare", "error"), [(5, ValueError), (6, KeyboardInterrupt)])
def test_an_error_in_one_micro_batch_leaves_paddle_as_it_was(tmp_path, rare, error):
    job = {"is_late": True, "bf16": True, "fp16_opt_level": "O2"}
    with pytest.raises(error):
        compared(tmp_path, [Plain, Fails], [rare], reentrant=False, **job)
    assert paddle.is_grad_enabled()
    assert paddle.matmul(paddle.ones([2, 2]), paddle.ones([2, 2])).dtype == paddle.float32
    with paddle.autograd.saved_tensors_hooks(id, id):  # it raises if any are still in place
        pass


class WaitsInTheTracker(Network):
    def run(self, block, hidden):
        with get_rng_state_tracker().rng_state("global_seed"):
            hidden = block(hidden)
        return nn.functional.dropout(hidden, 0.3)


def test_a_micro_batch_may_wait_within_fleets_tracker(tmp_path):
    found, expected = (accumulated(tmp_path, WaitsInTheTracker, rows([8] * 12), **flags) for flags in (STREAMED, {}))
    assert_same_training(found, expected)
    assert LAYER_BY_LAYER in found.said[-1]
