"""What the files of a model's weights say of it, from their names and the headers of safetensors files alone."""

import json
import math
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

from trainer_plugins.commands import CommandError, limits
from trainer_plugins.commands.shapes import Files, Weight
from trainer_plugins.planning import rounding

_MOST_AXES = 8
_IN_A_BLOCK = re.compile(r"(.*\.\d+)\.([^.]+)")  # the innermost repeated block, and its sublayer
_DTYPES = {  # PaddleNLP writes bfloat16 as U16. Of NumPy's missing 8-bit floats only the size matters
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (16, 32, 64)},
    **{"I8": "int8", "U8": "uint8", "BOOL": "bool", "BF16": "bfloat16", "U16": "bfloat16"},
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0"), "uint8"),
}


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Headers(NamedTuple):
    entries: dict[str, Entry]  # by name, with layer 10 after layer 9
    files: Files


def read(model: str) -> Headers:
    """Of the folder that is `model` or holds it. A model on the hub has no entries."""
    path = Path(model).expanduser()
    folder = path.parent if path.is_file() else path
    entries: dict[str, Entry] = {}
    room, are_for_torch = limits.JSON_BYTES, False
    for file in sorted(folder.glob("model*.safetensors")):
        try:
            text = _header(file, room)
            header, room = json.loads(text), room - len(text)
            are_for_torch |= (header.pop("__metadata__", None) or {}).get("format", "pt") == "pt"
            limits.check(len(entries) + len(header), limits.TENSORS, "tensors")
            entries |= {name: _entry(found) for name, found in header.items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CommandError(f"{file} has no readable header. Download it again, or pass --parameters.") from error
    if not entries:
        has_others = any(any(folder.glob(pattern)) for pattern in ("model_state*.pdparams", "pytorch_model*.bin"))
        return Headers({}, Files(stay=not has_others))
    largest = max(entries.values(), key=lambda entry: math.prod(entry.shape))
    files = Files(dtype=largest.dtype, are_transposed=are_for_torch)
    return Headers({name: entries[name] for name in sorted(entries, key=_by_number)}, files)


def weight_of(name: str, entry: Entry) -> Weight:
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


def _header(file: Path, most: int) -> bytes:
    """`safe_open` would refuse a file whose download has yet to end."""
    if not file.is_file():
        raise OSError("It is no regular file.")
    with file.open("rb") as stream:
        if (length := int.from_bytes(stream.read(8), "little")) > most:
            raise ValueError("The header is too long.")
        return stream.read(length)


def _entry(found: dict[str, Any]) -> Entry:
    shape = tuple(found["shape"])
    if len(shape) > _MOST_AXES or not all(type(side) is int and 0 <= side <= limits.PARAMETERS for side in shape):
        raise ValueError("That is no shape.")
    return Entry(shape, _DTYPES[found["dtype"]])


def _by_number(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(6), name)
