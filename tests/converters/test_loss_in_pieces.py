"""The exported function gives the losses and gradients of the whole logits."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp.peft.lora import LoRALinear

import trainer_plugins
from tests.support import array, assert_close, default_dtype, llama
from tests.support.orders import LAYER_BY_LAYER, accumulated, assert_same_training, rows
from trainer_plugins import loss_in_pieces

pytestmark = pytest.mark.usefixtures("lazy_device")
LABELS = np.random.default_rng(0).integers(0, 50, (2, 23))
SOME_IGNORED = np.where(LABELS % 3, LABELS, -100)


def frozen():
    head = nn.Linear(16, 50)
    head.weight.stop_gradient = head.bias.stop_gradient = True
    return head


def adapted():
    head = LoRALinear(16, 50, r=2, lora_alpha=4)
    head.lora_B.set_value(paddle.randn(head.lora_B.shape))
    return head


def with_z_loss(logits, labels):
    return nn.functional.cross_entropy(logits, labels, reduction="none").reshape([-1]) + logits.logsumexp(-1) ** 2


def whole(head, hidden, labels, loss=partial(nn.functional.cross_entropy, reduction="none")):  # noqa: B008
    is_counted, logits = labels != -100, head(hidden).astype("float32")
    losses = loss(logits.reshape([-1, logits.shape[-1]]), (labels * is_counted.astype("int64")).reshape([-1]))
    return losses.reshape(labels.shape) * is_counted.astype("float32")


def results(compute, make_head, labels, weights=None, passes=1):
    paddle.seed(3)
    head, hidden = make_head(), paddle.randn([*labels.shape, 16])
    hidden.stop_gradient = False
    losses = compute(head, hidden, paddle.to_tensor(labels))
    total = losses.mean() if weights is None else (losses * paddle.to_tensor(weights, "float32")).sum()
    for _ in range(passes):
        total.backward(retain_graph=passes > 1)
    trained = {name: array(param.grad) for name, param in head.named_parameters() if not param.stop_gradient}
    return {"losses": array(losses), "hidden": array(hidden.grad), **trained}


@pytest.mark.parametrize("head", [partial(nn.Linear, 16, 50), frozen, adapted], ids=["bias", "frozen", "lora"])
@pytest.mark.parametrize("labels", [LABELS, SOME_IGNORED, LABELS * 0 - 100], ids=["all", "some", "none"])
def test_losses_and_gradients_are_those_of_the_whole(head, labels):
    for tokens in (1, 7, 1000):
        for options in ({}, {"weights": LABELS / 50}):
            found = results(partial(loss_in_pieces, piece_tokens=tokens), head, labels, **options)
            assert_close(found, results(whole, head, labels, **options))


def test_a_retained_graph_and_paddle_grad():
    """Paddle's own cross-entropy spoils its softmax in a first pass, so the second is compared with that first."""
    head, pieces = partial(nn.Linear, 16, 50), partial(loss_in_pieces, piece_tokens=7)
    once, twice = results(whole, head, LABELS), results(pieces, head, LABELS, passes=2)
    assert_close(twice, {name: values * (1 if name == "losses" else 2) for name, values in once.items()})
    layer, hidden, labels = head(), paddle.randn([2, 23, 16]), paddle.to_tensor(LABELS)
    hidden.stop_gradient = False
    found, expected = (array(paddle.grad(one(layer, hidden, labels).sum(), hidden)[0]) for one in (pieces, whole))
    assert_close({"hidden": found}, {"hidden": expected})


def test_a_loss_of_the_users_own():
    head, found = partial(nn.Linear, 16, 50), partial(loss_in_pieces, loss=with_z_loss, piece_tokens=7)
    assert_close(results(found, head, SOME_IGNORED), results(partial(whole, loss=with_z_loss), head, SOME_IGNORED))


def test_the_weights_gradient_adds_up_in_fp32():
    with default_dtype("bfloat16"):
        head = nn.Linear(16, 50, bias_attr=False)
    gradients = []
    for count in (1, 512):  # in bf16, a sum of equal terms stops growing after 256 of them
        hidden, labels = paddle.ones([count, 16], "bfloat16"), paddle.ones([count], "int64")
        loss_in_pieces(head, hidden, labels, piece_tokens=1).mean().backward()
        gradients.append(array(head.weight.grad))
        head.clear_gradients()
    np.testing.assert_array_equal(*gradients)


def test_for_a_mean_each_counted_token_goes_through_the_layer_once():
    def counting(logits, labels):
        seen.append(logits.shape[0])
        return with_z_loss(logits, labels)

    seen = []
    results(partial(loss_in_pieces, loss=counting, piece_tokens=7), partial(nn.Linear, 16, 50), SOME_IGNORED)
    assert max(seen) == 7 and sum(seen[1:]) == (SOME_IGNORED != -100).sum()  # the first call tries two tokens


def test_what_cannot_be_cut_is_refused():
    hidden, labels, head = paddle.randn([2, 23, 16]), paddle.to_tensor(LABELS), nn.Linear(16, 50)
    temperature = paddle.to_tensor(2.0, stop_gradient=False)
    cases = {
        "labels of shape": lambda: loss_in_pieces(head, hidden, labels[:, 1:]),
        "at least 1": lambda: loss_in_pieces(head, hidden, labels, piece_tokens=0),
        "draws random": lambda: loss_in_pieces(nn.Sequential(nn.Dropout(0.5), head), hidden, labels),
        "mixes tokens": lambda: loss_in_pieces(head, hidden, labels, lambda x, y: with_z_loss(x - x.mean(0), y)),
        "no parameter of": lambda: loss_in_pieces(head, hidden, labels, lambda x, y: with_z_loss(x / temperature, y)),
    }
    for words, call in cases.items():
        with pytest.raises(ValueError, match=words):
            call()
    hidden.stop_gradient = False
    with pytest.raises(RuntimeError, match="cannot be differentiated again"):
        paddle.grad(loss_in_pieces(head, hidden, labels, piece_tokens=7).sum(), hidden, create_graph=True)


class Own(trainer_plugins.Trainer):
    def compute_loss(self, model, inputs):
        losses = self.losses(model.lm_head, model.get_decoder()(inputs["input_ids"])[0], inputs["labels"])
        return (losses * (1 + inputs["labels"] % 3).astype("float32")).mean()


@pytest.mark.parametrize("is_tied", [False, True])
def test_in_a_subclass_with_streamed_weights(tmp_path, is_tied):
    def run(losses, **flags):
        own = type("Own", (Own,), {"losses": staticmethod(losses)})
        return accumulated(
            tmp_path, partial(llama, tie_word_embeddings=is_tied), rows([24] * 12), trainer_class=own, **flags
        )

    found = run(lambda *given: loss_in_pieces(*given, piece_tokens=7), offload_parameters=True)
    assert_same_training(found, run(whole))
    assert LAYER_BY_LAYER in found.said[-1]
