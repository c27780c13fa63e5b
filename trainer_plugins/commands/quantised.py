"""The codes and scales of a model that is already quantised, where their sizes follow from its configuration."""

from collections.abc import Callable
from functools import partial

from trainer_plugins.commands import CommandError
from trainer_plugins.commands.configs import Config, number
from trainer_plugins.commands.shapes import Weight

Parts = list[tuple[tuple[int, ...], str | None]]  # shapes and types; None is the model's type
_EXCEPTIONS = ("ignore_modules", "modules_to_not_convert", "dynamic")  # they go by names, which only the files have


def settings_of(config: Config) -> Config:
    """Empty for a plain model. PaddleNLP writes this section into every configuration, with no method in it."""
    settings = config.get("quantization_config")
    return settings if isinstance(settings, dict) and _method(settings) else {}


def code_bits(settings: Config) -> int:
    return number(settings, "bits", default=4 if "4" in str(_method(settings)) or settings.get("load_in_4bit") else 8)


def stored(weights: list[Weight], settings: Config) -> list[Weight]:
    """The same with codes and scales in the place of each linear layer's matrix."""
    method = _method(settings)
    if not (isinstance(method, str) and method in _FORMATS) or any(map(settings.get, _EXCEPTIONS)):
        raise CommandError(
            f"The model is quantised with {method!r:.60}, and its sizes do not follow from its config.json. Give a "
            "folder that holds its .safetensors files."
        )
    found = []
    for weight in weights:
        if weight.takes_adapter:
            parts = _FORMATS[method](settings, *weight.shape)
            found += [Weight(shape, path=weight.path, dtype=dtype) for shape, dtype in parts]
        else:
            found.append(weight._replace(may_round=False))
    return found


def _method(settings: Config) -> object:
    return settings.get("weight_quantize_algo") or settings.get("quant_method")


def _by_column(bits: int, settings: Config, inputs: int, outputs: int) -> Parts:
    return [((outputs * bits // 8, inputs), "int8"), ((outputs,), None)]


def _in_blocks(settings: Config, inputs: int, outputs: int) -> Parts:
    """As QLoRA's. paddleformers puts `qlora_` before PaddleNLP's names."""
    codes = (inputs * outputs // 2, 1), "uint8"
    blocks = inputs * outputs // number(settings, "weight_blocksize", "qlora_weight_blocksize", default=64)
    if not (settings.get("weight_double_quant") or settings.get("qlora_weight_double_quant")):
        return [codes, ((blocks,), "float32")]
    second = number(settings, "weight_double_quant_block_size", "qlora_weight_double_quant_block_size", default=256)
    return [codes, ((blocks,), "uint8"), ((blocks // second,), "float32")]


def _in_groups(settings: Config, inputs: int, outputs: int) -> Parts:
    """Codes, zero points and scales, as GPTQ and AWQ have them."""
    rows = inputs if settings.get("group_size") == -1 else number(settings, "group_size", default=128)
    groups, words = -(-inputs // rows), outputs * number(settings, "bits") // 32
    return [((inputs, words), "int32"), ((groups, words), "int32"), ((groups, outputs), None)]


def _in_tiles(settings: Config, inputs: int, outputs: int) -> Parts:
    """8-bit floats, with a scale for each tile, or else one in all."""
    sides = settings.get("weight_block_size")
    sides = sides if isinstance(sides, list) and len(sides) == 2 else [outputs, inputs]
    rows, columns = (number({"weight_block_size": side}, "weight_block_size") for side in sides)
    return [((inputs, outputs), "uint8"), ((-(-inputs // columns), -(-outputs // rows)), "float32")]


_FORMATS: dict[str, Callable[[Config, int, int], Parts]] = {
    **dict.fromkeys(("weight_only_int8", "llm.int8", "a8w8linear", "a8w4linear", "fp8linear"), partial(_by_column, 8)),
    "weight_only_int4": partial(_by_column, 4),
    **dict.fromkeys(("nf4", "fp4"), _in_blocks),
    **dict.fromkeys(("gptq", "awq"), _in_groups),
    "fp8": _in_tiles,
}
