"""MLPs and norms run in pieces where a layer has too little room, and train as under stock."""

import logging
from functools import partial

import paddle
import pytest
from paddlenlp.transformers.llama.modeling import LlamaMLP

import trainer_plugins
from tests.support import TINY, array, assert_close, llama
from tests.support.orders import LAYER_BY_LAYER, accumulated, assert_same_training, lora, rows
from tests.support.streaming import STREAMED
from trainer_plugins.converters import token_wise
from trainer_plugins.planning import pieces

pytestmark = pytest.mark.usefixtures("lazy_device")
DATA = rows([24, 9, 17, 32, 12, 24, 30, 8, 16, 27, 5, 21])
ACTIVATIONS = {"offload_activations": True}


@pytest.fixture
def little_room(monkeypatch):
    """Layers of more than 20 tokens run in pieces of 7, and the loss in pieces of 5."""
    monkeypatch.setattr(pieces, "longest_whole", lambda *_: 20)
    monkeypatch.setattr(pieces, "layer_tokens", lambda *_: 7)
    monkeypatch.setattr(pieces, "loss_tokens", lambda *_: 5)


def hooked():
    model = llama()
    model.llama.layers[0].mlp.up_proj.register_forward_post_hook(lambda _, __, out: out - out.mean(1, keepdim=True))
    return model


CASES = {
    "plain": (llama, {}, "LlamaMLP runs in pieces"),
    "tied and fused": (partial(llama, tie_word_embeddings=True, fuse_attention_ffn=True), {}, "LlamaMLP runs in"),
    "recompute": (llama, {"recompute": True}, "LlamaRMSNorm runs in pieces"),
    "reentrant": (partial(llama, recompute_use_reentrant=True), {"recompute": True}, "LlamaMLP runs in pieces"),
    "lora": (partial(lora, TINY), {"recompute": True}, "LlamaMLP runs in pieces"),
    "lora with dropout": (partial(lora, TINY, 0.3), {"recompute": True}, "because it draws random numbers"),
    "a hook": (hooked, {}, "because it runs your code or hooks"),
}


@pytest.mark.parametrize("case", CASES)
def test_pieces_train_as_stock(tmp_path, caplog, little_room, case):
    model, common, words = CASES[case]
    expected = accumulated(tmp_path, model, DATA, **common)
    for flags in (ACTIVATIONS, STREAMED, STREAMED | {"optimizer_bucket_mb": 1}):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            found = accumulated(tmp_path, model, DATA, **common, **flags)
        assert_same_training(found, expected)
        assert words in caplog.text
        assert flags is ACTIVATIONS or LAYER_BY_LAYER in found.said[-1]


def test_on_the_cpu(tmp_path, caplog, little_room):
    paddle.set_device("cpu")
    with caplog.at_level(logging.INFO):
        assert_same_training(accumulated(tmp_path, llama, DATA, **ACTIVATIONS), accumulated(tmp_path, llama, DATA))
    assert "LlamaMLP runs in pieces" in caplog.text


@pytest.mark.parametrize("half", ["bf16", "fp16"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_half_precision(tmp_path, little_room, half, level):
    job = {half: True, "fp16_opt_level": level, "scale_loss": 2.0**19, "recompute": True, "max_steps": 5}
    found, expected = (accumulated(tmp_path, llama, DATA, **job, **flags) for flags in (ACTIVATIONS, {}))
    assert_same_training(found, expected, 0.05 if half == "bf16" else 0.01)


def test_a_stock_class_that_mixes_tokens_is_left_whole(tmp_path, caplog, little_room, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x - x.mean(1, keepdim=True)))
    monkeypatch.setattr(token_wise.stock_layers, "is_stock", lambda _: True)
    with caplog.at_level(logging.INFO):
        assert_same_training(accumulated(tmp_path, llama, DATA, **ACTIVATIONS), accumulated(tmp_path, llama, DATA))
    assert "LlamaMLP takes all tokens at once, because it mixes tokens" in caplog.text


def test_a_job_with_room_is_not_cut(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        accumulated(tmp_path, llama, DATA, **ACTIVATIONS)
    assert "--offload_activations" in caplog.text and "LlamaMLP" not in caplog.text


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_layer_that_may_be_cut_can_still_be_compiled_and_saved(tmp_path, little_room, device):
    paddle.set_device(device)
    model = llama()
    mlp, hidden = model.llama.layers[0].mlp, paddle.randn([1, 24, 32])
    expected = {"output": array(mlp(hidden))}
    trainer_plugins.offload(model, paddle.optimizer.SGD(parameters=model.parameters()), activations=True)
    paddle.jit.save(mlp, str(tmp_path / "mlp"), [paddle.static.InputSpec([1, None, 32])])
    assert_close({"output": array(paddle.jit.load(str(tmp_path / "mlp"))(hidden))}, expected)
    assert_close({"output": array(paddle.jit.to_static(mlp, full_graph=True)(hidden))}, expected)
