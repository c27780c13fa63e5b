"""The stock trainer's checkpoint files, read into host memory."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import paddle

_STORED = {"F32": "float32", "F64": "float64", "F16": "float16", "BF16": "uint16", "U16": "uint16", "I64": "int64"}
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
        data = np.memmap(folder / name, np.uint8, "c")
        start = 8 + int(data[:8].view("<u8")[0])
        for key, entry in json.loads(data[8:start].tobytes()).items():
            if key != "__metadata__":
                dtype, shape = np.dtype(_STORED[entry["dtype"]]), entry["shape"]
                arrays[key] = np.frombuffer(data, dtype, math.prod(shape), start + entry["data_offsets"][0]).reshape(
                    shape
                )
    return arrays
