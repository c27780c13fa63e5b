"""Finds a model's shapes: from its configuration, from the headers of its weight files, or from a bare count."""

import math
import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

from trainer_plugins.commands import CommandError, configs, headers, limits, quantised
from trainer_plugins.commands.configs import Config
from trainer_plugins.commands.families import FAMILIES
from trainer_plugins.commands.headers import Entry, Headers
from trainer_plugins.commands.shapes import Files, Shape, Weight
from trainer_plugins.foundation import dtypes
from trainer_plugins.planning import rounding

_PIECES = 256  # about as many matrices as a large model has
_IN_A_BLOCK = re.compile(r"(.*\.\d+)\.([^.]+)")  # the innermost repeated block, and its sublayer


def shape_of(model: str, parameters: int | None) -> Shape:
    config = configs.read(model)
    family, settings = config.get("model_type"), quantised.settings_of(config)
    is_known = isinstance(family, str) and family in FAMILIES and parameters is None
    try:
        entries, files = headers.read(model)
    except CommandError:
        if not (is_known or parameters):
            raise
        entries, files = Headers({}, Files())
    coded = _quantised_layers(entries)
    if is_known:
        shape = FAMILIES[str(family)](config)
    else:
        weights = _of_count(parameters) if parameters else _unpacked(entries, coded, settings)
        shape = _of_another_type(config, weights, is_a_count=bool(parameters))
    _check_size(shape.weights)
    if not (coded or settings):
        return replace(shape, files=files)
    stored = _as_stored(entries, coded) if coded else quantised.stored(shape.weights, settings)
    _check_size(stored)
    uncounted = [*shape.uncounted, "what its quantised layers take on the device while they compute"]
    return replace(shape, quantised=stored, files=Files(stay=False), uncounted=uncounted)


def _check_size(weights: list[Weight]) -> None:
    limits.check(sum(weight.size for weight in weights), limits.PARAMETERS, "parameters")
    limits.check(sum(weight.shape[0] if weight.is_stack else 1 for weight in weights), limits.TENSORS, "tensors")


def _of_another_type(config: Config, weights: list[Weight], *, is_a_count: bool) -> Shape:
    family = config.get("model_type")
    if not any(len(weight.shape) > 1 for weight in weights):
        raise CommandError(
            f"Cannot count the parameters of a model whose model_type is {family!r:.60}. Give a folder that holds its "
            f".safetensors files, or pass --parameters, such as 7.6B. The known types are {', '.join(FAMILIES)}."
        )
    uncounted = ["this model's buffers and tied weights", *["the size of its largest tensor"] * is_a_count]
    shape = Shape(str(family), weights, uncounted=[*uncounted, "its activations and logits"])
    with suppress(CommandError):
        like_llama = FAMILIES["llama"](_as_llama(config))
        guess = "how its activations differ from those of a Llama of its sizes"
        whole = like_llama.architecture and replace(like_llama.architecture, cuts_loss=False, cuts_layers=False)
        return replace(shape, architecture=whole, uncounted=[*uncounted, guess])
    return shape


def _as_llama(config: Config) -> Config:
    inner = config.get("text_config")
    return {**config, **(inner if isinstance(inner, dict) else {}), "model_type": "llama"}


def _of_count(parameters: int) -> list[Weight]:
    side = max(1, round((parameters / _PIECES) ** 0.5))
    count, rest = divmod(parameters, side * side)
    matrix = Weight((side, side), use=1, takes_adapter=True, may_round=True)
    return [matrix] * count + [Weight((1, rest), use=1)] * bool(rest)


def _quantised_layers(entries: dict[str, Entry]) -> set[str]:
    return {_layer(name) for name, one in entries.items() if len(one.shape) > 1 and rounding.is_quantised([one.dtype])}


def _as_stored(entries: dict[str, Entry], coded: set[str]) -> list[Weight]:
    """Codes and scales keep their types, and the other tensors get the model's."""
    return [
        _weight(name, entry)._replace(dtype=entry.dtype, may_round=False)
        if _layer(name) in coded
        else _weight(name, entry)
        for name, entry in entries.items()
        if all(entry.shape)
    ]


def _unpacked(entries: dict[str, Entry], coded: set[str], settings: Config) -> list[Weight]:
    """A quantised layer counts as a square matrix with an element for each code, since packing hides its shape."""
    found = [_weight(name, one) for name, one in entries.items() if _layer(name) not in coded and all(one.shape)]
    code_bytes = dict.fromkeys(map(_layer, entries), 0)
    for name, entry in entries.items():
        code_bytes[_layer(name)] = max(code_bytes[_layer(name)], math.prod(entry.shape) * dtypes.itemsize(entry.dtype))
    sides = [
        math.isqrt(size * 8 // quantised.code_bits(settings)) for name, size in code_bytes.items() if name in coded
    ]
    return found + [Weight((side, side), use=1, takes_adapter=True) for side in sides if side]


def _weight(name: str, entry: Entry) -> Weight:
    block = _IN_A_BLOCK.match(name)
    path: tuple[Hashable, ...] = block.groups() if block else ()
    is_product, is_of_experts = len(entry.shape) > 1 and "embed" not in name, "experts." in name
    return Weight(
        entry.shape,
        use=is_product,
        takes_adapter=is_product,
        path=path,
        may_round=bool(block) and rounding.suits(name, entry.shape, entry.dtype),
        is_of_experts=is_of_experts and "shared_expert" not in name,
    )


def _layer(name: str) -> str:
    return name.rpartition(".")[0]
