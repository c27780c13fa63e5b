"""Finds a model's shapes: from its configuration, a trainer's code, the headers of its files, or a bare count."""

import math
from contextlib import suppress
from dataclasses import replace

from trainer_plugins.commands import CommandError, built_shapes, configs, headers, limits, quantised
from trainer_plugins.commands.configs import Config
from trainer_plugins.commands.families import FAMILIES, GUESSED
from trainer_plugins.commands.headers import Entry, Headers
from trainer_plugins.commands.model_building import Unbuilt
from trainer_plugins.commands.shapes import Files, Shape, Weight
from trainer_plugins.foundation import dtypes
from trainer_plugins.planning import rounding

_REMEDY = "Give a folder that holds its .safetensors files, or pass --parameters, such as 7.6B."
_PIECES = 256  # about as many matrices as a large model has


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
    elif parameters:
        shape = _of_another_type(config, _of_count(parameters), is_a_count=True)
    else:
        shape = _built_or_read(config, _unpacked(entries, coded, settings))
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


def _built_or_read(config: Config, in_files: list[Weight]) -> Shape:
    _check_size(in_files)
    if not (package := built_shapes.package_of(config)):
        return _of_another_type(config, in_files, is_a_count=False)
    try:
        return built_shapes.shape_of(config, package)
    except Unbuilt as error:
        cause = f"{package.partition('.')[0]} could not build it ({error})"
    if not in_files:
        raise CommandError(f"Cannot count the model's parameters: {cause}. {_REMEDY}")
    shape = _of_another_type(config, in_files, is_a_count=False)
    return replace(shape, uncounted=[f"what only the model's code shows, since {cause}", *shape.uncounted])


def _of_another_type(config: Config, weights: list[Weight], *, is_a_count: bool) -> Shape:
    family = config.get("model_type")
    if not any(len(weight.shape) > 1 for weight in weights):
        raise CommandError(
            f"Cannot count the parameters of a model whose model_type is {family!r:.60}. {_REMEDY} "
            f"The known types are {', '.join(FAMILIES)}, and those that an installed trainer has code for."
        )
    uncounted = ["this model's buffers and tied weights", *["the size of its largest tensor"] * is_a_count]
    shape = Shape(str(family), weights, uncounted=[*uncounted, "its activations and logits"])
    with suppress(CommandError):
        like_llama = FAMILIES["llama"](_as_llama(config))
        guess = GUESSED.format("Llama")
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
        headers.weight_of(name, entry)._replace(dtype=entry.dtype, may_round=False)
        if _layer(name) in coded
        else headers.weight_of(name, entry)
        for name, entry in entries.items()
        if all(entry.shape)
    ]


def _unpacked(entries: dict[str, Entry], coded: set[str], settings: Config) -> list[Weight]:
    """A quantised layer counts as a square matrix with an element for each code, since packing hides its shape."""
    found = [
        headers.weight_of(name, one) for name, one in entries.items() if _layer(name) not in coded and all(one.shape)
    ]
    code_bytes = dict.fromkeys(map(_layer, entries), 0)
    for name, entry in entries.items():
        code_bytes[_layer(name)] = max(code_bytes[_layer(name)], math.prod(entry.shape) * dtypes.itemsize(entry.dtype))
    sides = [
        math.isqrt(size * 8 // quantised.code_bits(settings)) for name, size in code_bytes.items() if name in coded
    ]
    return found + [Weight((side, side), use=1, takes_adapter=True) for side in sides if side]


def _layer(name: str) -> str:
    return name.rpartition(".")[0]
