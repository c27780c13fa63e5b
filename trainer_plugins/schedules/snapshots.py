"""State that micro-batches share, as it was at one moment: whether it still is, and how to put it back.

Values are compared by identity, in one pass with no Python for each. Only a difference is looked at more closely.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from operator import is_, itemgetter
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from trainer_plugins.compat.paddle import layers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers import loops
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.patches import unpatched
from trainer_plugins.hooks import interception, saved_tensors
from trainer_plugins.schedules.reach import Reach

_ABSENT = object()
_SCALARS = (bool, int, float, str)


def _is_same(first: object, second: object) -> bool:
    return first is second or (type(first) in _SCALARS and type(first) is type(second) and first == second)


def _are_identical(now: Iterable[object], before: list[object]) -> bool:
    found = list(now)
    return len(found) == len(before) and all(map(is_, found, before))


class Attributes:
    """Those of the trainer and of every layer, which is where Paddle's and the trainers' own code keeps things."""

    def __init__(self, trainer: AnyTrainer, found: list[Layer], ignored: Iterable[str]) -> None:
        self._ignored = loops.TALLIES | layers.BOOKKEEPING | set(ignored)
        self._owners = [trainer, *(layer for layer in found for _ in range(2))]
        self._tables = [vars(trainer), *(table for layer in found for table in layers.attribute_tables(layer))]
        self._copies = [dict(dict.items(table)) for table in self._tables]
        self._values = list(chain.from_iterable(map(dict.values, self._tables)))

    def change(self) -> str | None:
        if _are_identical(values := list(chain.from_iterable(map(dict.values, self._tables))), self._values):
            return None
        for number, name in self._changed():
            return f"the attribute {name} of {type(self._owners[number]).__name__}"
        self._values = values
        return None

    def restore(self) -> None:
        for number, name in self._changed():
            table, before = self._tables[number], self._copies[number]
            table.update({name: before[name]}) if name in before else table.pop(name)

    def _changed(self) -> list[tuple[int, str]]:
        found = []
        for number, (table, before) in enumerate(zip(self._tables, self._copies, strict=True)):
            if not _are_identical(dict.values(table), list(before.values())):
                now, then = unpatched(dict(dict.items(table))), unpatched(before)
                names = sorted((now.keys() | then.keys()) - self._ignored)
                found += [(number, one) for one in names if not _is_same(now.get(one, _ABSENT), then.get(one, _ABSENT))]
        return found


class Named:
    """All that the user's code can get at. It is small, and empty if no such code runs."""

    def __init__(self, reach: Reach) -> None:
        self._reach, self._values = reach, _values(reach)
        self._contents = [list(dict.items(one) if isinstance(one, dict) else one) for one in reach.containers]
        self._cells = [cell.cell_contents for cell in reach.cells]
        self._bound = [namespace.get(name) for namespace, name, _ in reach.bindings]
        self._arrays = [array.tobytes() for array in reach.arrays]
        self._stamps = list(map(_stamp, reach.tensors))
        # Any other way to write to a tensor has been ruled out by reading the code.
        self._clones = [one.clone() if reach.sets_items and _is_buffer(one) else None for one in reach.tensors]

    def change(self) -> str | None:
        reach = self._reach
        if not _are_identical(values := _values(reach), self._values) and (
            len(values) != len(self._values) or not all(map(_is_same, values, self._values))
        ):
            return "a list, a dict or a variable that your code uses"
        if [array.tobytes() for array in reach.arrays] != self._arrays:
            return "an array that your code uses"
        for tensor, stamp in zip(reach.tensors, self._stamps, strict=True):
            if _stamp(tensor) != stamp:
                return f"the tensor {tensor.name}"
        return None

    def restore(self) -> None:
        reach = self._reach
        for container, contents in zip(reach.containers, self._contents, strict=True):
            if not _are_identical(
                _items(container), _items(dict(contents) if isinstance(container, dict) else contents)
            ):
                container.clear()
                container.update(contents) if isinstance(container, dict | set) else container.extend(contents)
        for cell, value in zip(reach.cells, self._cells, strict=True):
            cell.cell_contents = value
        for (namespace, name, owner), value in zip(reach.bindings, self._bound, strict=True):
            if namespace.get(name) is not value:
                namespace.update({name: value}) if isinstance(namespace, dict) else setattr(owner, name, value)
        for array, values in zip(reach.arrays, self._arrays, strict=True):
            if array.tobytes() != values:
                array[...] = np.frombuffer(values, array.dtype).reshape(array.shape)
        for tensor, (version, stop_gradient), clone in zip(reach.tensors, self._stamps, self._clones, strict=True):
            tensor.stop_gradient = stop_gradient
            if saved_tensors.version_of(tensor) != version:
                if clone is None:
                    raise too_late(f"the weight {tensor.name}")
                paddle.assign(clone, tensor)


def too_late(what: str) -> RuntimeError:
    return RuntimeError(
        f"Your code has changed {what} while a step's micro-batches ran layer by layer, where that cannot be taken "
        "back. Add a callback that overrides on_substep_end: they then run one after the other."
    )


def _items(container: Any) -> list[object]:
    return [*dict.keys(container), *dict.values(container)] if isinstance(container, dict) else list(container)


def _values(reach: Reach) -> list[object]:
    return [
        *chain.from_iterable(map(_items, reach.containers)),
        *map(len, reach.containers),
        *[cell.cell_contents for cell in reach.cells],
        *[namespace.get(name) for namespace, name, _ in reach.bindings],
    ]


def _stamp(tensor: Tensor) -> tuple[int, bool]:
    return saved_tensors.version_of(tensor), tensor.stop_gradient


def _is_buffer(tensor: Tensor) -> bool:
    return tensor.stop_gradient and not interception.keeper_of(tensor) and tensors.has_memory(tensor)


class Switches:
    """The attributes that code turns off for a part of a pass, as DPO does for a LoRA model's reference pass."""

    def __init__(self, found: list[Layer]) -> None:
        tables = [layers.attribute_tables(layer)[0] for layer in found]
        self._tables = {name: [table for table in tables if name in table] for name in layers.SWITCHES}
        self._usual = self._read()

    def set_aside(self) -> Callable[[], None]:
        """See Note [Waves]."""
        if (own := self._read()) == self._usual:
            return lambda: None
        self._write(self._usual)
        return partial(self._write, own)

    def _read(self) -> dict[str, list[object]]:
        return {name: list(map(itemgetter(name), tables)) for name, tables in self._tables.items()}

    def _write(self, values: Mapping[str, list[object]]) -> None:
        for name, tables in self._tables.items():
            for table, value in zip(tables, values[name], strict=True):
                table[name] = value
