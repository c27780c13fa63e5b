"""`paddle.distributed.load_state_dict`, the loader of paddleformers' default format, a tensor at a time.

Paddle's puts every file on the device, makes a second tensor for each that it has to transpose, split or join, and
only then writes to the model, all of which has to be there too. Here the device holds no more than the tensor that is
being written. Each rank maps the files for itself, and then for one tensor of the model after another:

1. Paddle's own engine for `aoa_config`, the model's rules of renaming, says which boxes of which saved tensors make it.
2. NumPy cuts, transposes and joins them on the host. Types change on the device, whose rounding is not the host's.
3. The tensor gets the result, through its keeper if it has one.
"""

import ast
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from trainer_plugins.checkpoint import flex_entries, flex_files
from trainer_plugins.checkpoint.deferred import Leave
from trainer_plugins.checkpoint.flex_entries import ShardedWeight
from trainer_plugins.checkpoint.flex_files import Stored
from trainer_plugins.compat.paddle import collectives, tensors
from trainer_plugins.compat.paddle.optimizers import replaced
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes, mapped
from trainer_plugins.foundation.log import logger
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import interception
from trainer_plugins.memory import filed
from trainer_plugins.memory.filed import Filed

_PIECE_BYTES = 4 << 20
_Move = tuple[Any, Any, list[str]]  # a box of a saved tensor, the box that it fills, and what is done on the way
_FLEX = "paddle.distributed.flex_checkpoint"


def load_by_tensor(patches: Patches, before: Callable[[], None] = lambda: None, leave: Leave | None = None) -> None:
    """Until `patches` are undone. `before` is called before each load."""
    if flex_entries.exist():
        patches.wrap(paddle.distributed, "load_state_dict", partial(_load_state_dict, before, leave))


def _load_state_dict(
    before: Callable[[], None], leave: Leave | None, original: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    before()
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    weights = given["state_dict"]
    if given.get("process_group") is None and given.get("unique_id") is None:
        stored = flex_files.read(Path(given["path"])) if all(map(_is_a_box, weights.values())) else None
        if all(collectives.of_all_ranks(stored is not None)):
            assert stored is not None
            return load(weights, stored, given.get("aoa_config"), leave)
    # The ranks have to send each other what they read, which Paddle does on the device.
    plain = [value for value in weights.values() if isinstance(value, Tensor)]
    with interception.held(plain), replaced(paddle, load=paddle.framework.io.load):
        return original(*args, **kwargs)


def _is_a_box(value: object) -> bool:
    return flex_entries.is_one(value) and not getattr(value, "is_flattened", False)


def load(
    weights: Mapping[str, ShardedWeight], stored: Mapping[str, Stored], rules: object = None, leave: Leave | None = None
) -> None:
    """Every rank calls it. `rules` is an `aoa_config`."""
    engine = _engine(weights, stored, rules) if rules is not None else None
    missing = set()
    for key, weight in sorted(weights.items()):
        wanted = _described(weight)
        if engine:
            found = engine.find_shard_sources(wanted)
            moves = [(one.source_slice, one.target_slice, one.postprocess_list or []) for one in found]
        elif key in stored and stored[key].shape != wanted.global_shape:
            raise ValueError(
                f"The checkpoint belongs to another model: {key} has shape {list(stored[key].shape)}, not "
                f"{list(wanted.global_shape)}. Load one of this model."
            )
        else:
            moves = [(wanted, wanted, [])]
        missing |= {source.key for source, _, _ in moves} - stored.keys()
        if leave and (values := _in_files(moves, stored, wanted)) and leave(flex_entries.tensor_of(weight), values):
            continue
        parts = [
            (_cut(stored[source.key], source, steps, wanted.dtype), target)
            for source, target, steps in moves
            if source.key in stored
        ]
        if parts:
            tensor = flex_entries.tensor_of(weight)
            _write(tensor, _joined(parts, wanted, tensor))
        mapped.forget_pages()
    if missing:
        logger.warning(f"The checkpoint has no {', '.join(sorted(missing))}, so the model keeps its own values there.")


def _described(weight: ShardedWeight) -> Any:
    dtype = tensors.dtype_name(flex_entries.tensor_of(weight).dtype)
    return _description(weight.key, weight.local_shape, weight.global_shape, weight.global_offset, dtype)


def _description(key: str, shape: Any, whole_shape: Any, offset: Any, dtype: str) -> Any:
    kind = import_module(f"{_FLEX}.dcp.sharded_weight").ShardedWeightDesc
    return kind(key, tuple(shape), tuple(whole_shape), tuple(offset), dtype)


def _engine(weights: Mapping[str, ShardedWeight], stored: Mapping[str, Stored], rules: object) -> Any:
    """Its rules may name any tensor of the model, and so it has to know those of the other ranks too."""
    targets: dict[str, list[Any]] = {}
    for of_rank in collectives.of_all_ranks({key: _described(weight) for key, weight in weights.items()}):
        for key, description in of_rank.items():
            targets.setdefault(key, []).append(description)
    sources = {
        key: [_description(key, one.shape, one.shape, (0,) * len(one.shape), one.dtype)] for key, one in stored.items()
    }
    return import_module(f"{_FLEX}.aoa.aoa_engine").AOAEngine(
        aoa_config=rules, source_state_shard_info=sources, destination_state_shard_info=targets
    )


def _cut(stored: Stored, source: Any, steps: list[str], dtype: str) -> np.ndarray:
    """Each of the `steps` is a permutation, such as "[1, 0]", or the name of a type."""
    values = np.asarray(stored.whole()[flex_files.box(source.global_offset, source.local_shape)])
    for step in (*steps, dtype):
        values = values.transpose(ast.literal_eval(step)) if step.startswith("[") else _cast(values, step)
    return values


def _cast(values: np.ndarray, dtype: str) -> np.ndarray:
    own = dtypes.numeric("bfloat16") if values.dtype == np.uint16 else values.dtype
    return filed.cast(values.view(own), dtype).view(dtypes.stored(dtype))


def _in_files(moves: list[_Move], stored: Mapping[str, Stored], wanted: Any) -> Filed | None:
    """The same work as a recipe, if the files have all of the tensor."""
    parts = []
    for source, _, steps in moves:
        if not (values := stored[source.key].filed if source.key in stored else None):
            return None
        values = values.box(flex_files.box(source.global_offset, source.local_shape))
        for step in (*steps, wanted.dtype):
            values = values.transposed(ast.literal_eval(step)) if step.startswith("[") else values.cast(step)
        parts.append(values)
    if sum(math.prod(part.shape) for part in parts) != math.prod(wanted.local_shape):
        return None
    if len(parts) == 1 and parts[0].shape == wanted.local_shape:
        return parts[0]

    def join(*arrays: np.ndarray) -> np.ndarray:
        joined = np.empty(wanted.local_shape, dtypes.numeric(wanted.dtype))
        for values, (_, target, _) in zip(arrays, moves, strict=True):
            joined[_box_within(target, wanted)] = values
        return joined

    return filed.derived(wanted.local_shape, wanted.dtype, parts, join)


def _box_within(target: Any, wanted: Any) -> flex_files.Box:
    return flex_files.box(tuple(np.subtract(target.global_offset, wanted.global_offset)), target.local_shape)


def _joined(parts: list[tuple[np.ndarray, Any]], wanted: Any, tensor: Tensor) -> np.ndarray:
    """What the parts leave out keeps the values that `tensor` has."""
    if len(parts) == 1 and parts[0][0].shape == wanted.local_shape:
        return parts[0][0]
    joined = np.zeros(wanted.local_shape, dtypes.stored(wanted.dtype))
    if sum(values.size for values, _ in parts) < math.prod(wanted.local_shape):
        np.concatenate(list(interception.pieces(tensor)), out=joined.reshape(-1).view(np.uint8))
    for values, target in parts:
        joined[_box_within(target, wanted)] = values
    return joined


def _write(tensor: Tensor, values: np.ndarray) -> None:
    source = tensors.shaped(tensors.from_array(values.ravel()), values.shape)
    if interception.keeper_of(tensor):
        return tensor.set_value(source)
    if not tensors.has_memory(tensor):  # it was made under `LazyGuard`
        tensors.share(tensor, paddle.empty(values.shape, tensor.dtype))
    tensors.copy(tensor, source, _PIECE_BYTES)  # in place, since it may be a view of one of fleet's buffers
