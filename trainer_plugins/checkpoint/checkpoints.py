"""The stock trainer's checkpoint files, read and written with no tensor on the device."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from trainer_plugins.checkpoint import pickles, safetensors_files
from trainer_plugins.compat.paddle import slots, tensors

_OPTIMIZER_INDEX, _MASTER_INDEX = "optimizer.safetensors.index.json", "master_weights.safetensors.index.json"


def has_whole_optimizer(folder: Path) -> bool:
    """Whether it holds state that `read_optimizer` reads: not quantized, and not split by rank."""
    if not (folder / _OPTIMIZER_INDEX).exists():
        return (folder / "optimizer.pdopt").exists()
    index = json.loads((folder / _OPTIMIZER_INDEX).read_text())
    has_masters = not index.get("master_weights") or (folder / _MASTER_INDEX).exists()
    return "weight_map" in index and index.get("ckpt_quant_stage", "O0") == "O0" and has_masters


def read_optimizer(folder: Path, params: dict[str, Any]) -> dict[str, Any]:
    """A state dict of arrays, which are mapped from the files and take no RAM of their own.

    `params` holds the model's parameters by their paths, under which a unified checkpoint files their state.
    """
    if not (folder / _OPTIMIZER_INDEX).exists():
        return pickles.load(folder / "optimizer.pdopt")
    index = json.loads((folder / _OPTIMIZER_INDEX).read_text())
    state = {key.partition("/")[::2]: array for key, array in _mapped(folder, index).items()}
    has_masters = index.get("master_weights", False)
    masters = _mapped(folder, json.loads((folder / _MASTER_INDEX).read_text())) if has_masters else None
    return by_name(folder, params, state, masters)


def by_name(
    folder: Path,
    params: dict[str, Any],
    state: dict[tuple[str, str], np.ndarray],
    masters: dict[str, np.ndarray] | None,
) -> dict[str, Any]:
    """The optimizer's state dict, from `state` by each parameter's path and slot, and `masters` by path."""

    def name_of(path: str) -> str:
        if path not in params:
            raise ValueError(f"{folder} belongs to another model: this one has no {path}. Resume from one of its own.")
        return params[path].name

    found: dict[str, Any] = {}
    for (path, slot), array in state.items():
        name = name_of(path)
        through_master = masters is not None and params[path].dtype != paddle.float32
        found[f"{name}_fp32_master_0_{slot}" if through_master else f"{name}_{slot}"] = array
    if masters is not None:
        found["master_weights"] = {
            name_of(p): a for p, a in masters.items() if params.get(p, a).dtype != paddle.float32
        }
    return found


def check_weights(params: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    """Refuses the weights of another model, of which the stock trainer would load whatever fits."""
    for path, param in params.items():
        saved = weights.get(path)
        if (saved is None and not param.stop_gradient) or (
            saved is not None and list(saved.shape) != list(param.shape)
        ):
            found = "is missing" if saved is None else f"has shape {list(saved.shape)}, not {list(param.shape)}"
            raise ValueError(f"The checkpoint belongs to another model: {path} {found}. Resume from one of this model.")


def _mapped(folder: Path, index: dict[str, Any]) -> dict[str, np.ndarray]:
    files = sorted(set(index["weight_map"].values()))
    return {key: array for name in files for key, array in safetensors_files.read(folder / name).items()}


def write_unified_optimizer(folder: Path, state_dict: dict[str, Any], params: dict[str, Any]) -> None:
    """Writes the files of a unified checkpoint a piece at a time. The stock writer first copies all to RAM."""
    paths = {param.name: path for path, param in params.items()}
    state = {}
    for key, tensor in state_dict.items():
        if key not in slots.NOT_TENSORS:
            name = max((key[:end] for end in range(len(key)) if key[end] == "_" and key[:end] in paths), key=len)
            state[f"{paths[name]}/{key[len(name) + 1 :].removeprefix('fp32_master_0_')}"] = tensor
    masters = {paths[name]: tensor for name, tensor in state_dict.get("master_weights", {}).items()}
    if masters:
        masters |= {path: param for path, param in params.items() if param.dtype == paddle.float32}
        _write(folder, _MASTER_INDEX, masters, {})
    _write(folder, _OPTIMIZER_INDEX, state, {"master_weights": bool(masters)})


def _write(folder: Path, index_name: str, values: dict[str, Any], facts: dict[str, bool]) -> None:
    name = index_name.replace(".safetensors.index.json", "-00001-of-00001.safetensors")
    safetensors_files.write(folder / name, values)
    size = sum(map(tensors.size, values.values()))
    index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(values, name), **facts}
    (folder / index_name).write_text(json.dumps(index, indent=4))
