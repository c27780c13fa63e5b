"""The process that `built_shapes.py` starts: it builds one model, and describes it in plain data."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from paddle.nn import Embedding, Layer

from trainer_plugins.compat.trainers.hollow_models import Builder
from trainer_plugins.converters import families

_SIZES = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("intermediate_size", "vocab_size", "num_experts_per_tok"),
)


def main(package: str, config: str, answer: str) -> None:
    """The last two are JSON files."""
    try:
        builder = Builder()
        found = _description(builder.build(package, json.loads(Path(config).read_bytes())))
        found["buffer_bytes"] = builder.buffer_bytes
    except Exception as error:  # a model's code may raise anything
        found = {"error": f"{type(error).__name__}: {error}"}
    Path(answer).write_text(json.dumps(found))


def _description(model: Layer) -> dict[str, Any]:
    owners = [(layer, param) for layer in model.sublayers(True) for param in layer.parameters(False)]
    tables = {id(param) for layer, param in owners if isinstance(layer, Embedding)}
    users = Counter(id(param) for _, param in owners)
    text = getattr(model.config, "text_config", None) or model.config
    return {
        "parameters": [
            {"name": name, "shape": param.shape, "is_table": id(param) in tables, "is_shared": users[id(param)] > 1}
            for name, param in model.named_parameters()
        ],
        "sizes": {name: size for name in _SIZES if isinstance(size := getattr(text, name, None), int)},
        "generates": families.is_causal(model) or type(model).__name__.endswith(("Generation", "LMHeadModel")),
        "cuts_loss": families.family_of(model) is not None,
    }
