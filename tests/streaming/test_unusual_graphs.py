"""Graphs that run twice, are differentiated twice, or reach a weight by no output of its layer."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import paddle
import pytest
from paddle import nn
from paddlenlp.trainer import Trainer as StockTrainer

import trainer_plugins
from tests.processes.jobs import Job
from tests.support import assert_close
from tests.support.streaming import STREAMED, hosted, trained

pytestmark = pytest.mark.usefixtures("lazy_device")
WIDTH = 96
ELSEWHERE = []


class Gated(nn.Layer):
    """`keep` gets a loss that depends on both weights, and returns the layer's further outputs."""

    def __init__(self, keep):
        super().__init__()
        self.weight, self.gate = (self.create_parameter([WIDTH, WIDTH]) for _ in range(2))
        self.keep, self.losses = keep, {}

    def forward(self, hidden):
        loss = (hidden @ self.gate).square().mean() + (hidden @ self.weight).square().mean()
        return hidden @ self.weight, self.keep(self, loss)


class Network(nn.Layer):
    def __init__(self, keep=None, frozen=False):
        paddle.seed(7)
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, WIDTH), nn.Linear(WIDTH, 64)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.gated = Gated(keep) if keep else None
        self.body[0].weight.stop_gradient = frozen

    def forward(self, input_ids, labels, penalized=False):
        rows = self.embedding(input_ids)
        hidden, extra = self.gated(rows) if self.gated else (rows, None)
        logits = self.head(self.body(hidden))
        loss = nn.functional.cross_entropy(logits, labels)
        return loss + (penalty(logits, rows) if penalized else 0), logits, extra


def penalty(outputs, inputs):
    return paddle.grad(outputs.sum(), inputs, create_graph=True)[0].square().mean()


def retained(model, batch):
    loss, logits, _ = model(**batch)
    loss.backward(retain_graph=True)
    return logits.square().mean()


def gradients_of_two_losses(model, batch):
    loss, logits, _ = model(**batch)
    first, second = (paddle.grad(one, model.embedding.weight, retain_graph=True)[0] for one in (loss, logits.mean()))
    return loss * (1 + float((first - second).norm()))


def penalty_in_forward(model, batch):
    return model(**batch, penalized=True)[0]


def penalty_before_another_pass(model, batch):
    noise = paddle.randn([2, 16, WIDTH])
    noise.stop_gradient = False
    early = penalty(model.body(noise), noise)
    return model(**batch)[0] + early


def by_the_other_output(model, batch):
    loss, _, extra = model(**batch)
    loss.backward(retain_graph=True)
    return extra


def with_a_returned_object(model, batch):
    loss, _, extra = model(**batch)
    return loss + extra.loss


def plus(find):
    return lambda model, batch: model(**batch)[0] + find(model.gated)


CASES = {
    "a retained graph": (retained, None),
    "the gradients of two losses": (gradients_of_two_losses, None),
    "a gradient penalty in forward": (penalty_in_forward, None),
    "a gradient penalty before another pass": (penalty_before_another_pass, None),
    "a second pass by another output": (by_the_other_output, lambda _, loss: loss),
    "a loss in a returned object": (with_a_returned_object, lambda _, loss: SimpleNamespace(loss=loss)),
    "a loss as an attribute": (plus(lambda layer: layer.loss), lambda layer, loss: setattr(layer, "loss", loss)),
    "a loss in a dict": (plus(lambda layer: layer.losses["a"]), lambda layer, loss: layer.losses.update(a=loss)),
}


def stepping(base, last_loss, within=lambda model: nullcontext()):
    class Stepping(base):
        def training_step(self, model, inputs):
            with within(self.model):
                loss = last_loss(self.model.train() or self.model, self._prepare_inputs(inputs))
                loss.backward()
            return loss.detach()

    return Stepping


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_stock(tmp_path, case, frozen):
    last_loss, keep = CASES[case]
    model = partial(Network, keep, frozen)
    expected = trained(tmp_path, model, trainer_class=stepping(StockTrainer, last_loss))
    for flags in (STREAMED, {"offload_parameters": True}):
        ours = stepping(trainer_plugins.Trainer, last_loss)
        assert_close(trained(tmp_path, hosted(model), trainer_class=ours, **flags), expected)


@pytest.mark.parametrize("flags", [STREAMED, {"offload_parameters": True}])
def test_a_loss_that_leaves_its_layer_unseen_stops_with_a_remedy_that_works(tmp_path, flags):
    model, last_loss = partial(Network, lambda _, loss: ELSEWHERE.append(loss)), plus(lambda _: ELSEWHERE.pop())
    expected = trained(tmp_path, model, trainer_class=stepping(StockTrainer, last_loss))
    held = stepping(trainer_plugins.Trainer, last_loss, lambda model: trainer_plugins.whole(model.gated))
    assert_close(trained(tmp_path, hosted(model), trainer_class=held, **flags), expected)
    with pytest.raises(RuntimeError, match="keep it as an attribute of that layer"):
        trained(tmp_path, hosted(model), trainer_class=stepping(trainer_plugins.Trainer, last_loss), **flags)


ON_RANKS = ["a retained graph", "a gradient penalty in forward", "a second pass by another output", "a loss in a dict"]


def trained_on(case, base, folder, **flags):
    last_loss, keep = CASES[case]
    return trained(folder, partial(Network, keep), trainer_class=stepping(base, last_loss), **flags)


def scenarios(ranks, device):
    return {
        f"{case} {level}": partial(
            trained_on, case, trainer_plugins.Trainer, auto_dp=True, auto_dp_sharding_level=level
        )
        for case in ON_RANKS
        for level in range(4)
    }


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(__name__, 2, "npu", tmp_path_factory.mktemp("ranks"), timeout=240)


@pytest.mark.parametrize("case", ON_RANKS)
def test_ranks_train_as_one(job, tmp_path, case):
    expected = trained_on(case, StockTrainer, tmp_path, per_device_train_batch_size=4)
    for level in range(4):
        for found in job[f"{case} {level}"]:
            assert_close(found, expected, 1e-4)
