"""The stock trainer's checkpoint files, read and written with no tensor on the device."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from trainer_plugins import mapped
from trainer_plugins.compat import slots, tensors

_STORED = {"F32": "float32", "F64": "float64", "F16": "float16", "BF16": "uint16", "U16": "uint16", "I64": "int64"}
_CODES = {dtype: code for code, dtype in _STORED.items()} | {"bfloat16": "U16"}  # as the stock trainer writes it
_OPTIMIZER_INDEX, _MASTER_INDEX = "optimizer.safetensors.index.json", "master_weights.safetensors.index.json"


def has_whole_optimizer(folder: Path) -> bool:
    """Whether it holds state that `read_optimizer` reads: not quantized, and not split by rank."""
    if not (folder / _OPTIMIZER_INDEX).exists():
        return (folder / "optimizer.pdopt").exists()
    index = json.loads((folder / _OPTIMIZER_INDEX).read_text())
    has_masters = not index.get("master_weights") or (folder / _MASTER_INDEX).exists()
    return "weight_map" in index and index.get("ckpt_quant_stage", "O0") == "O0" and has_masters


def read_optimizer(folder: Path, params: dict[str, Any]) -> dict[str, Any]:
    """A state dict of arrays. Those of a unified checkpoint are mapped from its files, and take no RAM of their own.

    `params` holds the model's parameters by their paths, under which a unified checkpoint files their state.
    """
    if not (folder / _OPTIMIZER_INDEX).exists():
        return paddle.load(str(folder / "optimizer.pdopt"), return_numpy=True)
    index = json.loads((folder / _OPTIMIZER_INDEX).read_text())
    has_masters = index.get("master_weights", False)

    def name_of(path: str) -> str:
        if path not in params:
            raise ValueError(f"{folder} belongs to another model: this one has no {path}. Resume from one of its own.")
        return params[path].name

    state: dict[str, Any] = {}
    for key, array in _mapped(folder, index).items():
        path, slot = key.split("/")
        name = name_of(path)
        through_master = has_masters and params[path].dtype != paddle.float32
        state[f"{name}_fp32_master_0_{slot}" if through_master else f"{name}_{slot}"] = array
    if has_masters:
        masters = _mapped(folder, json.loads((folder / _MASTER_INDEX).read_text()))
        state["master_weights"] = {
            name_of(p): a for p, a in masters.items() if params.get(p, a).dtype != paddle.float32
        }
    return state


def _mapped(folder: Path, index: dict[str, Any]) -> dict[str, np.ndarray]:
    """A safetensors file is the length of a JSON header, that header, and the tensors' bytes."""
    arrays = {}
    for name in sorted(set(index["weight_map"].values())):
        with (folder / name).open("rb") as file:
            data = mapped.map_file(file, writable=False)
        start = 8 + int(data[:8].view("<u8")[0])
        for key, entry in json.loads(data[8:start].tobytes()).items():
            if key != "__metadata__":
                dtype, shape = np.dtype(_STORED[entry["dtype"]]), entry["shape"]
                arrays[key] = np.frombuffer(data, dtype, math.prod(shape), start + entry["data_offsets"][0]).reshape(
                    shape
                )
    return arrays


def write_unified_optimizer(folder: Path, state_dict: dict[str, Any], params: dict[str, Any], limit: int) -> None:
    """Writes the files of a unified checkpoint `limit` bytes at a time. The stock writer first copies all to RAM."""
    paths = {param.name: path for path, param in params.items()}
    state = {}
    for key, tensor in state_dict.items():
        if key not in slots.NOT_TENSORS:
            name = max((key[:end] for end in range(len(key)) if key[end] == "_" and key[:end] in paths), key=len)
            state[f"{paths[name]}/{key[len(name) + 1 :].removeprefix('fp32_master_0_')}"] = tensor
    masters = {paths[name]: tensor for name, tensor in state_dict.get("master_weights", {}).items()}
    if masters:
        masters |= {path: param for path, param in params.items() if param.dtype == paddle.float32}
        _write(folder, _MASTER_INDEX, masters, limit, {})
    _write(folder, _OPTIMIZER_INDEX, state, limit, {"master_weights": bool(masters)})


def _write(folder: Path, index_name: str, values: dict[str, Any], limit: int, facts: dict[str, bool]) -> None:
    name = index_name.replace(".safetensors.index.json", "-00001-of-00001.safetensors")
    values = dict(sorted(values.items(), key=lambda item: -item[1].element_size()))  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "np"}}
    size = 0
    for key, tensor in values.items():
        start, size = size, size + tensors.count(tensor) * tensor.element_size()
        dtype = _CODES[tensors.dtype_name(tensor.dtype)]
        header[key] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / name).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in values.values():
            total, step = tensors.count(tensor), max(1, limit // tensor.element_size())
            for start in range(0, total, step):
                part = tensors.view(tensor, start, min(step, total - start))
                file.write(tensors.as_array(part if tensors.on_host(part) else part.cpu()).view(np.uint8).data)
                mapped.forget_pages()
    index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(values, name), **facts}
    (folder / index_name).write_text(json.dumps(index, indent=4))
