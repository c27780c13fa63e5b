"""Each family of PaddleNLP takes its loss in pieces, and trains as under the stock trainer."""

import numpy as np
import paddle
import pytest
from paddlenlp import transformers
from paddlenlp.transformers.deepseek_v2 import modeling as deepseek
from paddlenlp.transformers.mixtral.modeling import MixtralSparseMoeBlock

from tests.support import assert_close, make_trainer, weights
from tests.support.pieces import watch_pieces, without_key_biases

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 1, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2}
SHORT = {"n_embd": 32, "n_layer": 1, "n_head": 4, "rotary_dim": 4}
DEEPSEEK = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "first_k_dense_replace": 1}
YUAN = {"pad_token_id": 0, "eod_token": 0, "sep_token": 1, "max_position_embeddings": 64, "causal_mask": True}
YUAN_SWITCHES = ("use_loss_mask", "use_flash_attention", "reset_attention_mask", "reset_position_ids")
MASK = np.tril(np.ones((12, 12), bool))
INPUTS = {
    "ChatGLM": {"position_ids": np.tile(np.arange(12), (2, 1)), "attention_mask": MASK[None].astype("int64")},
    "DeepseekV2": {"attention_mask": MASK},
    "DeepseekV3": {"attention_mask": MASK},
}
FAMILIES = {
    "Bloom": {"n_layer": 1, "n_head": 4},
    "ChatGLM": {"inner_hidden_size": 44, "bos_token_id": 1, "gmask_token_id": 0, "mask_token_id": 0},
    "ChatGLMv2": {"padded_vocab_size": 64, "ffn_hidden_size": 44, "kv_channels": 8},
    "CodeGen": SHORT,
    "DeepseekV2": DEEPSEEK,
    "DeepseekV3": DEEPSEEK,
    "Gemma": GROUPED | {"head_dim": 8},
    "GPT": {"ignore_index": -100},
    "GPTJ": SHORT | {"pad_token_id": 0},
    "Jamba": GROUPED | {"use_mamba_kernels": False, "num_experts": 1, "attn_layer_offset": 0},
    "Llama": {"tie_word_embeddings": True},
    "Mamba": {"tie_word_embeddings": False},
    "Mistral": GROUPED,
    "Mixtral": GROUPED | {"num_local_experts": 2},
    "OPT": {"word_embed_proj_dim": 32},
    "QWen": {"kv_channels": 8, "seq_length": 64},
    "Qwen2": GROUPED,
    "Qwen2Moe": GROUPED | {"num_experts": 0},
    "RW": {"n_layer": 1, "n_head": 4},
    "Yuan": {"num_key_value_heads": 4} | YUAN | dict.fromkeys(YUAN_SWITCHES, False),
}


def batches(family):
    ids = np.random.default_rng(0).integers(2, 64, (4, 13))
    ids[:, 2:4] = 0, 1  # ChatGLM looks for its mask and its beginning
    found = [{"input_ids": row[:-1], "labels": np.where(np.arange(12) < 3 + row[0] % 3, -100, row[1:])} for row in ids]
    return [row | INPUTS.get(family, {}) for row in found]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_stock(tmp_path, monkeypatch, family):
    def build():
        paddle.seed(7)
        config = getattr(transformers, f"{family}Config")(**SIZES | FAMILIES[family])
        return without_key_biases(getattr(transformers, f"{family}ForCausalLM")(config))

    def run(**flags):
        job = {"max_steps": 2, "per_device_train_batch_size": 2, "adam_epsilon": 1e-3, "learning_rate": 1e-2}
        trainer = make_trainer(tmp_path, build, **job, **flags)
        trainer.train_dataset = batches(family)
        return trainer.train().training_loss, weights(trainer.model)

    # DeepSeek's rotation and Mixtral's routing do not run with this Paddle.
    monkeypatch.setattr(deepseek, "apply_rotary_pos_emb", lambda queries, keys, *_: (queries, keys))
    monkeypatch.setattr(MixtralSparseMoeBlock, "forward", lambda self, hidden: (self.experts[0](hidden), None))
    seen = watch_pieces(monkeypatch)
    (expected_loss, expected), (loss, found) = run(), run(offload_activations=True)
    assert seen == ["pieces"] * 2
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_close(found, expected)
