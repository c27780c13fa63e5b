"""The sizes of a model's parameters, worked out from its configuration."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trainer_plugins import dtypes
from trainer_plugins.commands import CommandError
from trainer_plugins.planning.specs import MASTER, ParamSpec, SlotSpec

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Shape:
    family: str
    sizes: list[int]  # the elements of each parameter, in the order of the forward pass; a tied one counts once
    tied: bool = False  # whether the first, an embedding, is also the output layer
    buffer_bytes: int = 0  # of tensors that are no parameters

    @property
    def parameters(self) -> int:
        return sum(self.sizes)

    def specs(self, dtype: str) -> list[ParamSpec]:
        """For training all of them with AdamW. In half precision that is level O2, with master weights."""
        slots = tuple(
            SlotSpec(name, "float32", 1) for name in ["moment1", "moment2", *[MASTER] * (dtype in dtypes.HALF)]
        )
        return [
            ParamSpec(str(number), (size,), dtype, dtype, slots, layer=number, tied=self.tied and not number)
            for number, size in enumerate(self.sizes)
        ]


def of(config: Config) -> Shape:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise CommandError(
            f"Cannot count the parameters of a model whose model_type is {family!r}. "
            f"The known types are {', '.join(FAMILIES)}. For another, multiply its parameters by the bytes a "
            "parameter that plan prints for a known model of a similar size."
        )
    if _is_quantized(config.get("quantization_config")):
        raise CommandError("The model is quantized, and plan is for training all weights. Give the unquantized model.")
    return FAMILIES[family](config)


def _is_quantized(settings: Any) -> bool:
    """PaddleNLP writes this section into every configuration, with no method in it."""
    return isinstance(settings, dict) and bool(settings.get("quant_method") or settings.get("weight_quantize_algo"))


def _decoder(config: Config) -> Shape:
    family = config["model_type"]
    hidden, inner = _number(config, "hidden_size"), _number(config, "intermediate_size")
    heads, layers = _number(config, "num_attention_heads"), _number(config, "num_hidden_layers")
    head = _number(config, "head_dim", default=hidden // heads)
    query, key = heads * head, _number(config, "num_key_value_heads", default=heads) * head
    layer = [hidden * query, hidden * key, hidden * key, query * hidden, *[hidden * inner] * 3, hidden, hidden]
    if family == "qwen2":
        layer += [query, key, key]
    elif config.get("attention_bias"):
        layer += [query, key, key, hidden]
    if config.get("mlp_bias"):
        layer += [inner, inner, hidden]
    embedding, tied = _number(config, "vocab_size") * hidden, bool(config.get("tie_word_embeddings"))
    # PaddleNLP gives each layer its own fp32 tables of sines and cosines, for every position.
    rotary = layers * 2 * 4 * head * _number(config, "max_position_embeddings", default=2048)
    sizes = [embedding, *layer * layers, hidden, *[embedding] * (not tied)]
    return Shape(family, sizes, tied=tied, buffer_bytes=rotary)


def _encoder(config: Config) -> Shape:
    """With the head for sequence classification."""
    hidden, inner = _number(config, "hidden_size", "dim"), _number(config, "intermediate_size", "hidden_dim")
    tables = [_number(config, "vocab_size"), _number(config, "max_position_embeddings")]
    if config.get("type_vocab_size"):
        tables.append(_number(config, "type_vocab_size"))
    if config.get("use_task_id"):
        tables.append(_number(config, "task_type_vocab_size"))
    norm, square = [hidden, hidden], [hidden * hidden, hidden]
    layer = [*square * 4, *norm, hidden * inner, inner, inner * hidden, hidden, *norm]
    names = config.get("id2label")
    labels = _number(config, "num_labels", default=len(names) if names and isinstance(names, dict) else 2)
    sizes = [rows * hidden for rows in tables] + norm + layer * _number(config, "num_hidden_layers", "n_layers")
    sizes += [*square, hidden * labels, labels]
    return Shape(config["model_type"], sizes)


def _number(config: Config, *names: str, default: int | None = None) -> int:
    value = next((config[name] for name in names if config.get(name) is not None), default)
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        found = "missing" if value is None else repr(value)
        raise CommandError(f"{names[0]} is {found} in the model's config.json. It has to be a positive whole number.")
    return value


FAMILIES: dict[str, Callable[[Config], Shape]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2"), _decoder),
    **dict.fromkeys(("bert", "distilbert", "ernie", "roberta", "xlm-roberta"), _encoder),
}
