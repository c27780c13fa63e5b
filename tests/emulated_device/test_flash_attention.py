"""The device's flash attention gives what plain attention does, and keeps no scores."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddlenlp import transformers

from tests import emulated_device as emu
from tests.support import TINY, array, assert_close

pytestmark = pytest.mark.usefixtures("npu")
ROWS, TOKENS, HEADS, WIDTH = 2, 70, 4, 8


def flash(query, key, value, mask=None):
    options = 0.0, mask is None, True, False, False, False
    run = partial(paddle.base.core.eager._run_custom_op, "flash_attention_npu")
    return run(query, key, value, None, mask, None, None, *options)[0]


def plain(query, key, value, added):
    key, value = (paddle.repeat_interleave(one, HEADS // one.shape[2], 2) for one in (key, value))
    query, key, value = (one.transpose([0, 2, 1, 3]) for one in (query, key, value))
    scores = paddle.matmul(query, key, transpose_y=True) / WIDTH**0.5 + added
    return paddle.matmul(paddle.nn.functional.softmax(scores), value).transpose([0, 2, 1, 3])


def with_gradients(attend, key_heads, dtype):
    random = np.random.default_rng(0)
    values = [random.normal(size=(ROWS, TOKENS, heads, WIDTH)) for heads in (HEADS, key_heads, key_heads, HEADS)]
    *inputs, gradient = (paddle.to_tensor(one.astype("float32")).astype(dtype) for one in values)
    for tensor in inputs:
        tensor.stop_gradient = False
    output = attend(*inputs)
    found = [output, *paddle.grad(output, inputs, gradient)]
    return {number: array(tensor).astype("float32") for number, tensor in enumerate(found)}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2), ("float16", 2e-3)])
@pytest.mark.parametrize(("key_heads", "kind"), [(4, "causal"), (1, "causal"), (2, "bool"), (2, "added")])
def test_it_is_plain_attention(dtype, tolerance, key_heads, kind):
    hidden = np.triu(np.ones((TOKENS, TOKENS), bool), 1)
    if kind != "causal":
        hidden = np.random.default_rng(1).random((ROWS, 1, TOKENS, TOKENS)) < 0.5
    added = paddle.to_tensor(hidden * np.float32(-1e4))
    mask = {"causal": None, "bool": paddle.to_tensor(hidden), "added": added.astype(dtype)}[kind]
    with emu.lazy(2):
        found = with_gradients(partial(flash, mask=mask), key_heads, dtype)
    assert_close(found, with_gradients(partial(plain, added=added), key_heads, "float32"), tolerance)


def test_it_allocates_only_its_results():
    query, key, value, gradient = (paddle.ones([1, 1024, HEADS, WIDTH]) for _ in range(4))
    query.stop_gradient = key.stop_gradient = value.stop_gradient = False
    emu.reset_peak()
    before = emu.live_bytes()
    paddle.grad(flash(query, key, value), [query, key, value], gradient)
    assert emu.peak_bytes() - before < 8 * 4 * query.size  # the scores of one head would be 32 times the query


def test_shapes_that_do_not_match_are_refused():
    query, key = paddle.ones([1, 4, 4, 8]), paddle.ones([1, 4, 3, 8])
    with pytest.raises(OSError, match="do not match"):
        flash(query, key, key)


@pytest.mark.parametrize("family", ["Llama", "Qwen2"])
@pytest.mark.parametrize("padding", [None, 0, 5], ids=["no mask is built", "a causal mask", "padded"])
def test_a_model_gets_the_gradients_of_plain_attention(monkeypatch, family, padding):
    ids = np.random.default_rng(0).integers(1, 64, (2, 24))
    mask = np.arange(24) >= np.array([[0], [padding or 0]])
    inputs = {"input_ids": ids, "labels": np.where(mask, ids, -100), "attention_mask": mask}

    def gradients(is_flash):
        paddle.seed(7)
        sizes = TINY | {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32}
        config = getattr(transformers, f"{family}Config")(**sizes, use_flash_attention=is_flash)
        model = getattr(transformers, f"{family}ForCausalLM")(config)
        model(**{name: paddle.to_tensor(values) for name, values in inputs.items()})[0].backward()
        return {name: array(param.grad) for name, param in model.named_parameters() if "k_proj.bias" not in name}

    expected, called = gradients(False), []
    run = paddle.base.core.eager._run_custom_op
    monkeypatch.setattr(paddle.base.core.eager, "_run_custom_op", lambda *all: called.append(all[0]) or run(*all))
    monkeypatch.setenv("USE_CASUAL_MASK", str(padding is None))
    assert_close(gradients(True), expected)
    assert called == ["flash_attention_npu"] * TINY["num_hidden_layers"]
