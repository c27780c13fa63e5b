"""The shape of a model whose type has no entry in `families.py`, from a trainer's own code for it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainer_plugins.commands import CommandError, headers, limits, model_building
from trainer_plugins.commands.configs import Config, number
from trainer_plugins.commands.families import FAMILIES, GUESSED, TOWERS_LEFT_OUT
from trainer_plugins.commands.headers import Entry
from trainer_plugins.commands.shapes import Shape, Weight
from trainer_plugins.compat.trainers import model_types
from trainer_plugins.planning.activation_sizes import Architecture

# The names of settings.
_LAYERS = re.compile(r"(num_(hidden_|decoder_)?|n_|encoder_|decoder_)layers?|depth")
_WIDTH = re.compile(r"hidden_size|d_model|n_embd|embed_dim")
_EXPERTS = re.compile(r"(num_(local_)?|n_routed_)experts")
_OTHER_SIZES = re.compile(r"(moe_)?intermediate_size|vocab_size|num_(attention_)?heads")
_ANY_SIZE = re.compile(r".*(_size|_dim|_heads|_rank|_layers|_experts|_channels|_embeddings)")
_PARTS = 64  # of a configuration, such as `text_config`
# Of parameters.
_OF_A_TOWER = re.compile(r"vis(ual|ion)|audio")
_OF_AN_MLP = re.compile(r"\.(mlp|ffn|feed_forward)\.")
_OF_ONE_EXPERT = re.compile(r"experts\.(\d+)\.")


def package_of(config: Config) -> str | None:
    """That of a trainer's code for it. With no number of layers, that code would describe some default model."""
    has_layers = any(_LAYERS.fullmatch(name) for part in _parts(config) for name in part)
    return model_types.package_of(config.get("model_type")) if has_layers else None


def shape_of(config: Config, package: str) -> Shape:
    """Raises `Unbuilt` if the trainer fails."""
    for part in _parts(config):
        _check(part)
    found = model_building.survey(package, config)
    parameters = [one for one in found["parameters"] if all(one["shape"])]
    parameters.sort(key=lambda one: not (one["is_table"] and one["is_shared"]))  # `Shape` has a tied one first
    experts = {int(match[1]) + 1 for one in parameters if (match := _OF_ONE_EXPERT.search(one["name"]))}
    chosen, listed = found["sizes"].get("num_experts_per_tok"), max(experts, default=1)
    weights = [_weight(one, chosen, listed) for one in parameters]
    names = [one["name"] for one in parameters]
    in_mlps = sum(one.size * one.use for name, one in zip(names, weights, strict=True) if _OF_AN_MLP.search(name))
    architecture = _architecture(found, in_mlps)
    guess = GUESSED.format("Llama" if found["generates"] else "BERT")
    return Shape(
        config["model_type"],
        weights,
        architecture,
        tied=any(one["is_table"] and one["is_shared"] for one in parameters),
        buffer_bytes=found["buffer_bytes"],
        uncounted=[guess if architecture else "its activations and logits"]
        + [TOWERS_LEFT_OUT] * any(map(_OF_A_TOWER.search, names)),
    )


def _parts(config: Config) -> Iterator[Config]:
    parts = [config]
    for part in parts:
        yield part
        parts += [one for name, one in part.items() if name.endswith("config") and isinstance(one, dict)]
        limits.check(len(parts), _PARTS, "parts in its configuration")


def _check(part: Config) -> None:
    """Importing a trainer takes longer than a refusal may, so absurd sizes are found here."""

    def largest(names: re.Pattern[str], least: int = 1, most: int = limits.NUMBER) -> int:
        given = [name for name, value in part.items() if names.fullmatch(name) and not isinstance(value, list | None)]
        return max((number(part, name, least=least, most=most) for name in given), default=0)

    layers, width, experts = largest(_LAYERS, most=limits.LAYERS), largest(_WIDTH), largest(_EXPERTS, least=0)
    for name, value in part.items():
        if _ANY_SIZE.fullmatch(name) and type(value) is int:
            number(part, name, least=-1)
    limits.check(layers * experts, limits.TENSORS, "experts")
    limits.check(width * max(layers * width, largest(_OTHER_SIZES)), limits.PARAMETERS, "or more parameters")
    inner = largest(re.compile("moe_intermediate_size" if experts else "intermediate_size"))
    limits.check(2 * layers * max(1, experts) * width * inner, limits.PARAMETERS, "or more parameters")


def _weight(parameter: dict[str, Any], chosen: int | None, listed: int) -> Weight:
    """A token meets `chosen` experts, of those that are `listed` in a layer or stacked in a parameter."""
    name, shape = parameter["name"], tuple(parameter["shape"])
    weight = headers.weight_of(name, Entry(shape, "bfloat16"))
    is_product = len(shape) > 1 and (parameter["is_shared"] or not parameter["is_table"])
    share = min(1, chosen / (shape[0] if weight.is_stack else listed)) if weight.is_of_experts and chosen else 1
    return weight._replace(
        use=share * (is_product and not _OF_A_TOWER.search(name)),
        takes_adapter=is_product and len(shape) == 2 and bool(weight.path),
    )


def _architecture(found: dict[str, Any], in_mlps: float) -> Architecture | None:
    sizes = found["sizes"]
    with suppress(CommandError):  # its sizes have names of their own
        hidden, layers = number(sizes, "hidden_size"), number(sizes, "num_hidden_layers")
        inner = round(in_mlps / ((2 + found["generates"]) * hidden * layers)) or sizes.get("intermediate_size")
        family = "llama" if found["generates"] else "bert"
        usual = {"model_type": family, "max_position_embeddings": 1, "intermediate_size": inner or 4 * hidden}
        if like := FAMILIES[family](sizes | usual).architecture:
            return replace(like, cuts_loss=found["cuts_loss"], cuts_layers=False)
    return None
