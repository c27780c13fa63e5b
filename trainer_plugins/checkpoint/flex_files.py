"""The tensors of a folder that Paddle's flex loader reads, as arrays that are mapped from its files.

Such a folder is of one of two kinds. Hugging Face's has safetensors files of whole tensors, and nothing else.
One that `paddle.distributed.save_state_dict` wrote has a file for each rank, and a `.metadata` file that says which
box of which tensor each of them holds. A rank that kept its part flat has saved only a range of its box's elements.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import paddle

from trainer_plugins.checkpoint import pickles, safetensors_files
from trainer_plugins.foundation import dtypes
from trainer_plugins.memory.filed import Filed

Box = tuple[slice, ...]

_CACHED_HEADERS = ".auto_generated.metadata"  # what the stock loader leaves in a folder of Hugging Face's


def box(offset: tuple[int, ...], shape: tuple[int, ...]) -> Box:
    return tuple(slice(start, start + length) for start, length in zip(offset, shape, strict=True))


@dataclass
class _Part:
    values: np.ndarray
    box: Box
    flat_range: tuple[int, int] | None = None


@dataclass
class Stored:
    shape: tuple[int, ...]
    dtype: str
    parts: list[_Part] = field(default_factory=list)
    filed: Filed | None = None  # the same values, if one file has them whole

    def whole(self) -> np.ndarray:
        """It takes RAM only if it was saved in parts."""
        if len(self.parts) == 1 and self.parts[0].values.size == np.prod(self.shape):
            return self.parts[0].values.reshape(self.shape)
        joined = np.zeros(self.shape, dtypes.stored(self.dtype))
        for part in self.parts:
            joined[part.box].flat[slice(*part.flat_range or (None,))] = part.values.ravel()
        return joined


def read(folder: Path) -> dict[str, Stored] | None:
    """None if this machine lacks some of the files, or the folder holds no checkpoint or several."""
    tables = [path for path in folder.glob("*.metadata") if not path.name.endswith(_CACHED_HEADERS)]
    if tables:
        return _read_by_table(tables[0]) if len(tables) == 1 else None
    found: dict[str, Stored] = {}
    for path in sorted(folder.glob("*.safetensors")):
        entries = safetensors_files.entries(path)
        found |= {key: _whole(array, entries[key]) for key, array in _arrays(path).items()}
    return found or None


def _whole(array: np.ndarray, values: Filed | None) -> Stored:
    dtype = "bfloat16" if array.dtype == np.uint16 else array.dtype.name
    return Stored(array.shape, dtype, [_Part(array, box((0,) * array.ndim, array.shape))], values)


def _read_by_table(path: Path) -> dict[str, Stored] | None:
    table = paddle.load(str(path))
    names = set(table.storage_metadata.values())
    files = {name: _arrays(path.with_name(name)) for name in names if path.with_name(name).exists()}
    # A part may have been saved by several ranks, and any one of their files will do.
    holders = {
        (index.tensor_key, tuple(index.global_offset), index.flattened_range): files[name]
        for index, name in table.storage_metadata.items()
        if name in files
    }
    found = {}
    for key, parts in table.state_dict_metadata.items():
        found[key] = Stored(tuple(parts[0].global_shape), parts[0].dtype)
        for part in dict.fromkeys(parts):
            holder = holders.get((key, tuple(part.global_offset), part.flattened_range))
            if holder is None:
                return None
            found[key].parts.append(_Part(holder[key], box(part.global_offset, part.local_shape), part.flattened_range))
    return found


def _arrays(path: Path) -> dict[str, np.ndarray]:
    return safetensors_files.read(path) if path.suffix == ".safetensors" else pickles.load(path)
