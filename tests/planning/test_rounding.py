import pytest

from trainer_plugins.planning import rounding


@pytest.mark.parametrize(
    ("path", "is_rounded"),
    [
        ("layers.0.mlp.gate_proj.weight", True),
        ("layers.0.mlp.experts.gate_up_proj", True),
        ("layers.0.mlp.experts.gate_up_proj_bias", False),
        ("layers.0.mlp.gate.weight", False),
        ("layers.0.mlp.shared_expert_gate.weight", False),
        ("layers.0.mlp.router.weight", False),
        ("layers.0.self_attn.q_proj.lora_A", False),
        ("LayerNorm.blocks.0.first.weight", False),
        ("Embedding.blocks.0.positions.weight", False),
    ],
)
def test_which_matrices_are_rounded(path, is_rounded):
    assert rounding.suits(path, (64, 64), "bfloat16") == is_rounded
