"""With weights and activations on the host, training gives the stock result."""

import copy
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp import transformers
from paddlenlp.trainer import Trainer as StockTrainer

from tests.support import (
    TINY,
    Calls,
    array,
    assert_close,
    llama,
    make_trainer,
    models,
    outcome,
    partly_frozen,
    train,
    user_code,
    weights,
)
from tests.support.streaming import STREAMED, hosted, trained
from trainer_plugins import OffloadCallback
from trainer_plugins.hooks import absence
from trainer_plugins.memory.link import Link
from trainer_plugins.streaming import placing

pytestmark = pytest.mark.usefixtures("lazy_device")
BF16 = {"bf16": True, "fp16_opt_level": "O2"}
WIDER = TINY | {"hidden_size": 64, "intermediate_size": 96}


def with_whole_logits():
    model = llama(WIDER)
    model.lm_head.register_forward_post_hook(lambda *_: None)
    return model


def assert_as_stock(folder, model, own, tolerance=1e-5, **common):
    expected = trained(folder, model, trainer_class=StockTrainer, **common)
    assert_close(trained(folder, hosted(model), **common | own), expected, tolerance)


def route(block, hidden):
    """Mixtral's own routing fails on Paddle 3.3. Only the two experts that the first token prefers run."""
    scores = block.gate(hidden)
    shares = nn.functional.softmax(scores)
    return sum(block.experts[n](hidden) * shares[..., n : n + 1] for n in scores[0, 0].topk(2)[1].tolist()), scores


class Labelled(nn.Layer):
    """Gives every kind of model one signature."""

    def __init__(self, family, task, **config):
        super().__init__()
        paddle.seed(7)
        sizes = {**WIDER, "num_attention_heads": 4, "max_position_embeddings": 64, **config}
        self.task, self.inner = (
            task,
            getattr(transformers, family + task)(getattr(transformers, f"{family}Config")(**sizes)),
        )

        for layer in self.inner.sublayers():
            if type(layer).__name__ == "MixtralSparseMoeBlock":
                layer.forward = partial(route, layer)

    def forward(self, input_ids, labels):
        labels = labels[:, 0] % 2 if "Sequence" in self.task else labels
        return self.inner(input_ids=input_ids, labels=labels)[:2]


EXPERTS = {"num_key_value_heads": 2, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "Llama": ("ForCausalLM", {"tie_word_embeddings": True}),
    "Qwen2": ("ForCausalLM", {"num_key_value_heads": 2, "attention_dropout": 0.1}),
    "Mistral": ("ForCausalLM", {"num_key_value_heads": 2}),
    "Gemma": ("ForCausalLM", {"num_key_value_heads": 4, "head_dim": 16}),
    "GPT": ("ForCausalLM", {}),
    "OPT": ("ForCausalLM", {"word_embed_proj_dim": 64}),
    "Bloom": ("ForCausalLM", {"n_layer": 2, "n_head": 4}),
    "Mixtral": ("ForCausalLM", {"num_local_experts": 4, **EXPERTS}),
    "Bert": ("ForMaskedLM", {}),
    "Ernie": ("ForSequenceClassification", {}),
    "Roberta": ("ForSequenceClassification", {}),
    "Albert": ("ForSequenceClassification", {"embedding_size": 32}),
    "T5": (
        "ForConditionalGeneration",
        {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 2, "decoder_start_token_id": 0, "bos_token_id": 0},
    ),
    "Bart": (
        "ForConditionalGeneration",
        {
            "d_model": 64,
            "encoder_attention_heads": 4,
            "decoder_attention_heads": 4,
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 96,
            "decoder_ffn_dim": 96,
        },
    ),
}


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_architectures(tmp_path, family):
    task, config = ARCHITECTURES[family]
    assert_as_stock(tmp_path, partial(Labelled, family, task, **config), STREAMED)


def hooked():
    model = llama(WIDER, tie_word_embeddings=True)
    model.llama.embed_tokens.weight.register_hook(lambda gradient: gradient.clip(-1e-3, 1e-3))
    return model


ACCUMULATING = {"gradient_accumulation_steps": 2}
# The model, the flags of both runs, ours alone, and the tolerance.
CASES = {
    "weights alone": (llama, ACCUMULATING, {"offload_parameters": True}, 1e-5),
    "activations alone": (with_whole_logits, {}, {"offload_activations": True}, 0),
    "with the loss in pieces": (partial(llama, WIDER), {}, {"offload_activations": True}, 1e-5),
    "callback": (
        llama,
        {},
        {"trainer_class": StockTrainer, "callbacks": [OffloadCallback(parameters=True, activations=True)]},
        1e-5,
    ),
    "no flag": (llama, {}, {}, 0),
    "other flags": (llama, {}, {"trainer_class": StockTrainer, "flatten_param_grads": True}, 1e-5),
    "recompute": (partial(llama, WIDER, recompute=True), {"recompute": True, **ACCUMULATING}, STREAMED, 1e-5),
    "reentrant": (partial(llama, WIDER, recompute_use_reentrant=True), {"recompute": True}, STREAMED, 1e-5),
    "frozen and tied": (partly_frozen, ACCUMULATING, {**STREAMED, "flatten_param_grads": True}, 1e-5),
    "hook on a table": (hooked, {}, STREAMED, 1e-5),
    "lora": (models.lora, {}, STREAMED, 1e-5),
    "experts": (models.Experts, {"max_steps": 8, "release_grads": True}, STREAMED, 1e-5),
    "device update": (llama, ACCUMULATING, {**STREAMED, "offload_update": "device"}, 1e-5),
    "half": (llama, {}, {**STREAMED, "offload_ratio": 0.5}, 1e-5),
    "disk": (partly_frozen, ACCUMULATING, {**STREAMED, "offload_dir": True}, 1e-5),
    "lamb": (llama, {"optimizer": models.lamb}, STREAMED, 1e-5),
    "custom clip": (llama, {"optimizer": models.custom_clipped}, STREAMED, 1e-5),
    "to_static": (models.Tagger, {"to_static": True}, {"offload_parameters": True}, 1e-5),
    "bf16": (llama, BF16, STREAMED, 3e-2),
    "master gradients": (llama, {**BF16, "amp_master_grad": True}, STREAMED, 3e-2),
    "fp16": (llama, {"fp16": True, "scale_loss": 256.0}, STREAMED, 1e-2),
    "overflow": (llama, {"fp16": True, "scale_loss": 2.0**36}, STREAMED, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_flags(tmp_path, case):
    model, common, own, tolerance = CASES[case]
    assert_as_stock(
        tmp_path, model, own | {"offload_dir": str(tmp_path) if "offload_dir" in own else None}, tolerance, **common
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_users_code(tmp_path, seed):
    script = user_code.random_script(seed) + [("on_step_end", name) for name in list(user_code.ON_WEIGHTS)[seed:][:1]]
    print(script)
    expected = user_code.run(script, tmp_path, trainer_class=StockTrainer)
    assert_close(user_code.run(script, tmp_path, **STREAMED), expected)


def test_on_host_draws_what_the_device_would():
    def built(make):
        return weights(make()) | {"next": array(paddle.rand([4]))}

    assert_close(built(hosted(llama)), built(llama), 0)


@pytest.mark.parametrize("options", [{}, {"low_cpu_mem_usage": True}, {"dtype": "bfloat16"}], ids=str)
@pytest.mark.parametrize("safe", [False, True])
def test_loading_and_generating(tmp_path, safe, options):
    llama().save_pretrained(str(tmp_path), safe_serialization=safe, max_shard_size=20_000)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, str(tmp_path), **options)
    plain, streamed = load(), hosted(load)()
    assert all(absence.is_absent(param) == (param.ndim > 1) for param in streamed.parameters())
    assert_close(weights(streamed), weights(plain), 0)
    ids = paddle.to_tensor([[3, 4, 5]])
    texts = [
        m.generate(ids, attention_mask=paddle.ones_like(ids), use_cache=True, max_length=4)[0]
        for m in (plain, streamed)
    ]
    assert texts[0].tolist() == texts[1].tolist()


def test_layers_that_are_added_later_run():
    def logits(build):
        model = models.LoRAModel(build(), models.LoRAConfig(target_modules=[".*q_proj.*"], r=3, dtype="float32"))
        return array(model(input_ids=paddle.to_tensor([[3, 4]]))[0])

    np.testing.assert_array_equal(logits(hosted(llama)), logits(llama))


@pytest.mark.parametrize("unified", [False, True])
def test_saving_resuming_and_what_comes_after(tmp_path, unified):
    def after(folder, model, resume=None, **own):
        steps = {"save_strategy": "steps", "save_steps": 2, "evaluation_strategy": "steps", "eval_steps": 2}
        best = {"load_best_model_at_end": True, "greater_is_better": True, "unified_checkpoint": unified}
        trainer = train(tmp_path / folder, resume, model=model, adam_epsilon=1e-3, **steps, **best, **own)
        trainer.save_model(str(tmp_path / "final"))
        saved = transformers.AutoModelForCausalLM.from_pretrained(str(tmp_path / "final"))
        assert_close(weights(saved), weights(copy.deepcopy(trainer.model)), 0)
        assert bool(placing.host_copies(trainer.model)) == bool(own)
        return outcome(trainer) | {"loss": np.array(trainer.evaluate()["eval_loss"])}

    expected = after("stock", llama)
    assert_close(after("ours", hosted(llama), **STREAMED), expected)
    assert_close(after("resumed", hosted(llama), tmp_path / "ours" / "checkpoint-2", **STREAMED), expected)


class Table(nn.Layer):
    def __init__(self, kind, hand_out):
        super().__init__()
        self.hand_out = hand_out
        if kind == "buffer":
            self.register_buffer("values", paddle.rand([24, 256]))
        else:
            self.values = self.create_parameter([24, 256])
            self.values.stop_gradient = kind == "frozen"

    def forward(self):
        return self.hand_out(self.values)


class UsesTable(nn.Layer):
    def __init__(self, kind, hand_out):
        super().__init__()
        paddle.seed(7)
        self.embedding, self.table, self.head = nn.Embedding(64, 256), Table(kind, hand_out), nn.Linear(256, 64)

    def forward(self, input_ids, labels):
        table = self.table()
        return (nn.functional.cross_entropy(self.head(self.embedding(input_ids) * table), labels),)


ALL_OF_IT = {
    "a slice": lambda values: values[:24, :],
    "an ellipsis": lambda values: values[...],
    "detach": lambda values: values.detach(),
    "a cast to its own type": lambda values: values.astype("float32"),
    "contiguous": lambda values: values.contiguous(),
}


@pytest.mark.parametrize("how", ALL_OF_IT)
@pytest.mark.parametrize("kind", ["buffer", "frozen", "trained"])
def test_a_layer_hands_out_all_of_its_table(tmp_path, kind, how):
    """As rotary tables do when a row is as long as they are."""
    model = partial(UsesTable, kind, ALL_OF_IT[how])
    expected = trained(tmp_path, model, trainer_class=StockTrainer)
    for flags in (STREAMED, {"offload_parameters": True}):
        assert_close(trained(tmp_path, hosted(model), **flags), expected)


def test_a_gradient_by_paddle_grad():
    def gradient(build):
        model = build()
        if placing.residency_of(model):
            placing.to_host(model, (), Link(1024))  # beside this bucket the table is large
        ids = paddle.to_tensor([[3, 4, 3]])
        return array(paddle.grad(model(ids, labels=ids)[0], model.parameters()[:1])[0])

    tied = partial(llama, tie_word_embeddings=True)
    np.testing.assert_allclose(gradient(hosted(tied)), gradient(tied), atol=1e-7)


def test_an_exception_in_a_pass_leaves_a_model_that_can_be_saved(tmp_path):
    def arm(model, state, **_):
        before.update(weights(model))
        model.llama.layers[1].mlp.up_proj.register_forward_post_hook(lambda *_: 1 / 0)

    before = {}
    trainer = make_trainer(tmp_path, hosted(llama), [Calls(on_step_end=arm)], **STREAMED)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.save_model(str(tmp_path))
    assert_close(paddle.load(str(tmp_path / "model_state.pdparams"), return_numpy=True), before, 0)
    with paddle.autograd.saved_tensors_hooks(lambda x: x, lambda x: x):  # ours are gone
        pass
