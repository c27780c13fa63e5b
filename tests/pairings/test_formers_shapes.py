"""`plan` knows the shapes of the model types that only paddleformers has."""

import math
from importlib import import_module

import pytest

from tests.pairings import installed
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
