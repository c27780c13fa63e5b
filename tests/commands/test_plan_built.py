"""`plan` for a type that it has no entry for, and that PaddleNLP can build."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.plans import plan
from trainer_plugins.commands import CommandError, counting, limits

GEMMA_7B = {"model_type": "gemma", "hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28}
GEMMA_7B |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256, "vocab_size": 256000}


def test_it_has_the_published_count_and_runs_nothing_from_the_folder(tmp_path, monkeypatch):
    for name in ("paddle", "paddlenlp", "modeling"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    config = GEMMA_7B | {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
    report = plan(tmp_path, config, "--sequence-length", "128", "--lora-rank", "8")
    assert report["parameters"] == 8_537_680_896
    assert report["activations"]["plain"] > report["activations"]["recompute"] > 0
    assert not (tmp_path / "ran").exists()


def test_a_build_that_takes_too_much_is_given_up_for_the_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BUILDING_BYTES", 1 << 20)
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_7B))
    with pytest.raises(CommandError, match=r"paddlenlp could not build it \(it takes more than 1 MiB"):
        counting.shape_of(str(tmp_path), None)
    save_file({"layers.0.up.weight": np.zeros((64, 32), np.float32)}, tmp_path / "model.safetensors")
    report = plan(tmp_path, None)
    assert report["parameters"] == 64 * 32
    assert any("could not build it" in line for line in report["left_out"])
