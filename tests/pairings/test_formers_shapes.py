"""`plan` knows the shapes of the model types that only paddleformers has."""

import json
import math
from collections import Counter
from importlib import import_module

import pytest

from tests.pairings import installed
from trainer_plugins.commands import counting
from trainer_plugins.commands.families import FAMILIES

pytestmark = pytest.mark.skipif("paddleformers" not in installed.TRAINERS, reason="needs it")
SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 3, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
ERNIE_EXPERTS = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 20, "moe_num_shared_experts": 2}
ERNIE_LAYERS = {"moe_layer_start_index": 1, "moe_layer_end_index": 2, "num_nextn_predict_layers": 0}


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("ernie4_5", "Ernie4_5", {}),
        ("ernie4_5_moe", "Ernie4_5_Moe", ERNIE_EXPERTS | ERNIE_LAYERS),
        ("gpt_oss", "GptOss", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_shapes_are_those_of_the_real_model(family, name, options):
    package = f"paddleformers.transformers.{family}"
    config = getattr(import_module(f"{package}.configuration"), f"{name}Config")(**SIZES, **HEADS, **options)
    model = getattr(import_module(f"{package}.modeling"), f"{name}ForCausalLM")(config)
    real = [math.prod(param.shape) for param in model.parameters()]
    assert sorted(FAMILIES[family](config.to_dict()).sizes) == sorted(real)


QWEN_VL_3B = {"model_type": "qwen2_5_vl", "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
QWEN_VL_3B |= {"num_attention_heads": 16, "num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True}
QWEN_VL_3B["rope_scaling"] = {"type": "mrope", "mrope_section": [16, 24, 24]}
QWEN_VL_3B["vision_config"] = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048}
GEMMA_1B = {"model_type": "gemma3_text", "hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26}
GEMMA_1B |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "vocab_size": 262144}


@pytest.mark.parametrize(("config", "published"), [(QWEN_VL_3B, 3_754_622_976), (GEMMA_1B, 999_885_952)])
def test_a_type_with_no_entry_is_built(tmp_path, config, published):
    (tmp_path / "config.json").write_text(json.dumps(config))
    shape = counting.shape_of(str(tmp_path), None)
    assert (shape.parameters, shape.tied) == (published, True)
    assert (shape.architecture.layers, shape.architecture.inner) == (
        config["num_hidden_layers"],
        config["intermediate_size"],
    )


def test_qwen3_5_has_the_vision_tower_of_qwen3_vl():
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 20, "num_heads": 4, "patch_size": 4}
    vision |= {"temporal_patch_size": 2, "spatial_merge_size": 2, "out_hidden_size": 24, "num_position_embeddings": 9}
    package = "paddleformers.transformers.qwen3_vl"
    settings = import_module(f"{package}.configuration").Qwen3VLVisionConfig(**vision, deepstack_visual_indexes=[])
    real = import_module(f"{package}.modeling").Qwen3VLVisionModel(settings).parameters()
    text = SIZES | HEADS | {f"linear_{name}": 4 for name in ("num_value_heads", "num_key_heads", "conv_kernel_dim")}
    config = {"model_type": "qwen3_5", "text_config": text | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}}
    alone, both = (Counter(FAMILIES["qwen3_5"](config | more).sizes) for more in ({}, {"vision_config": vision}))
    assert both - alone == Counter(math.prod(param.shape) for param in real)
