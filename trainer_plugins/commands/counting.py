"""Finds a model's shapes: from its configuration, from the headers of its weight files, or from a bare count."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainer_plugins.commands import CommandError, configs, families
from trainer_plugins.commands.families import FAMILIES, Config
from trainer_plugins.commands.shapes import Shape, Weight

_PIECES = 256  # about as many matrices as a large model has


def shape_of(model: str, parameters: int | None) -> Shape:
    config = configs.read(model)
    family = config.get("model_type")
    if families.is_quantized(config):
        raise CommandError("The model is quantized, which plan cannot count. Give the unquantized model.")
    if isinstance(family, str) and family in FAMILIES and parameters is None:
        return FAMILIES[family](config)
    weights = _of_count(parameters) if parameters else _in_headers(Path(model).expanduser())
    if not weights:
        raise CommandError(
            f"Cannot count the parameters of a model whose model_type is {family!r}. Give a folder that holds its "
            f".safetensors files, or pass --parameters, such as 7.6B. The known types are {', '.join(FAMILIES)}."
        )
    uncounted = ["this model's buffers and tied weights", *["the size of its largest tensor"] * bool(parameters)]
    shape = Shape(str(family), weights, uncounted=[*uncounted, "its activations and logits"])
    with suppress(CommandError):
        like_llama = FAMILIES["llama"](_as_llama(config))
        guess = "how its activations differ from those of a Llama of its sizes"
        whole = like_llama.architecture and replace(like_llama.architecture, cuts_loss=False, cuts_layers=False)
        return replace(shape, architecture=whole, uncounted=[*uncounted, guess])
    return shape


def _as_llama(config: Config) -> Config:
    return {**config, **(config.get("text_config") or {}), "model_type": "llama"}


def _of_count(parameters: int) -> list[Weight]:
    side = max(1, round((parameters / _PIECES) ** 0.5))
    count, rest = divmod(parameters, side * side)
    return [Weight((side, side), use=1, takes_adapter=True)] * count + [Weight((1, rest), use=1)] * bool(rest)


def _in_headers(path: Path) -> list[Weight]:
    shapes: dict[str, tuple[int, ...]] = {}
    for file in (path.parent if path.is_file() else path).glob("model*.safetensors"):
        try:
            with file.open("rb") as stream:  # `safe_open` would refuse a file whose download has yet to end
                header = json.loads(stream.read(min(file.stat().st_size, int.from_bytes(stream.read(8), "little"))))
            shapes |= {name: tuple(entry["shape"]) for name, entry in header.items() if name != "__metadata__"}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise CommandError(f"{file} has no readable header. Download it again, or pass --parameters.") from error

    def by_number(name: str) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(6), name)

    is_product = {name: len(shape) > 1 and "embed" not in name for name, shape in shapes.items()}
    return [Weight(shapes[name], is_product[name], is_product[name]) for name in sorted(shapes, key=by_number)]
