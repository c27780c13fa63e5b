"""Safetensors files, without all of one in RAM. One is the length of a JSON header, that header, and the bytes.

`safetensors.safe_open` is not used for the values, because it only hands out copies. `read` returns every array of a
file at once, to a loader that takes them one by one, so they have to be views of a mapping whose pages can be given
back. A copy is of a whole tensor, and `safe_open`'s own mapping stays resident until it is closed, even for slices.
With release 0.8, reading a file of 256 MiB that way raised the process's peak by 128 to 260 MiB, where this takes 6.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import mapped, progress
from trainer_plugins.hooks import interception
from trainer_plugins.memory import filed
from trainer_plugins.memory.filed import Filed
from trainer_plugins.memory.files import Extent, UsersFile, WeightsFileError

_CODES = {
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
}
_STORED = {code: dtype for dtype, code in _CODES.items()} | {"BF16": "uint16"}


def can_write(values: Mapping[str, object]) -> bool:
    known = {*_CODES, "bfloat16"}
    return all(isinstance(v, Tensor) and v.is_dense() and tensors.dtype_name(v.dtype) in known for v in values.values())


def write(path: Path, values: Mapping[str, Tensor], *, bfloat16: str = "U16", label: str = "np") -> None:
    """PaddleNLP gives `bfloat16` the code of the integers that stand for it, and paddleformers gives it its own."""
    ordered = sorted(values.items(), key=lambda item: -item[1].element_size())  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": label}}
    size = 0
    for key, tensor in ordered:
        start, size = size, size + tensors.size(tensor)
        code = _CODES.get(tensors.dtype_name(tensor.dtype), bfloat16)
        header[key] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(path).open("wb") as file, progress.bar(progress.SAVING, size):
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            for piece in interception.pieces(tensor):
                file.write(piece.data)
                progress.advance(piece.nbytes, progress.SAVING)


def entries(path: str | Path) -> dict[str, Filed | None]:
    """Reads only the header. None is a tensor of a type that NumPy lacks."""
    file = UsersFile(path)
    try:
        with safe_open(path, "np"):  # it checks that the header's tensors fill the file exactly
            pass
    except SafetensorError as error:
        raise WeightsFileError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from error
    length = int(Extent(file, 0, 8).read().view("<u8")[0])
    header = json.loads(Extent(file, 8, length).read().tobytes())
    header.pop("__metadata__", None)
    found: dict[str, Filed | None] = dict.fromkeys(header)
    for key, entry in header.items():
        (start, stop), dtype = entry["data_offsets"], _STORED.get(entry["dtype"])
        if dtype:
            extent = Extent(file, 8 + length + start, stop - start)
            found[key] = filed.in_extent(extent, entry["shape"], "bfloat16" if dtype == "uint16" else dtype)
    return found


def read(path: Path) -> dict[str, np.ndarray]:
    """The arrays take no RAM of their own."""
    with path.open("rb") as file:
        data = mapped.map_file(file, writable=False)
    start, arrays = 8 + int(data[:8].view("<u8")[0]), {}
    for key, entry in json.loads(data[8:start].tobytes()).items():
        if key != "__metadata__":
            shape, first = entry["shape"], start + entry["data_offsets"][0]
            values = np.frombuffer(data, _STORED[entry["dtype"]], math.prod(shape), first)
            arrays[key] = mapped.forgetful(values.reshape(shape))
    return arrays
