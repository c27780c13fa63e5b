"""The state that an optimizer keeps for a parameter, and the tables in which it keeps it."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import paddle

from trainer_plugins.compat import meshes
from trainer_plugins.compat.optimizers import Group, Optimizer, current_block, replaced
from trainer_plugins.compat.tensors import Tensor, dtype_name, local, own_shape

MASTER = "master_weight"
NOT_TENSORS = ("master_weights", "LR_Scheduler")


@dataclass(frozen=True)
class Slot:
    """One tensor of a parameter's state."""

    name: str  # such as "moment1"
    table: str  # its table in the optimizer
    owner: str  # its name in that table: the parameter's, or the master weight's
    key: str  # the tensor's own name, and its key in a state dict
    shape: tuple[int, ...]
    own_shape: tuple[int, ...]  # of this rank's part, where a mesh splits the parameter
    dtype: str
    fill: float
    width: int  # values for each element of the parameter; 0 for a small tensor, such as a step count
    on_cpu: bool = False


def declared(optimizer: Optimizer, group: Group, param: Tensor) -> list[Slot]:
    """What the optimizer would create for `param`. Nothing is allocated, and the optimizer is left as it was."""
    found: list[Slot] = []
    whole, own = tuple(param.shape), tuple(own_shape(param))

    def master(_: Tensor) -> Any:
        key = f"{param.name}_fp32_master_0"
        found.append(Slot(MASTER, MASTER, param.name, key, whole, own, "float32", 0.0, 1))
        return SimpleNamespace(name=key, dtype=paddle.float32, shape=param.shape)

    def accumulator(
        name: str,
        param: Any,
        dtype: Any = None,
        fill_value: float = 0.0,
        shape: Any = None,
        type: Any = None,
        device: Any = None,
    ) -> None:
        table = name if optimizer._name is None else f"{optimizer._name}_{name}"
        dims = tuple(param.shape if shape is None else shape)
        width, rest = divmod(math.prod(dims), math.prod(whole))
        width = 0 if rest or (shape is not None and dims == (1,)) else width
        key, dtype = f"{param.name}_{table}_0", dtype_name(dtype or param.dtype)
        part = own if width and dims == whole else dims
        found.append(Slot(name, table, param.name, key, dims, part, dtype, float(fill_value), width, device == "cpu"))

    # Entering a group overwrites the optimizer's options, so this runs on a copy.
    probe = object.__new__(type(optimizer))
    vars(probe).update(vars(optimizer), _add_accumulator=accumulator, _create_master_weight=master)
    setattr(probe, _created_name(optimizer), set())
    type(probe)._create_accumulators(probe, current_block(), group.argument([param]))
    return found


def _created_name(optimizer: Optimizer) -> str:
    name = "_already_create_accumulator"
    return name if hasattr(optimizer, name) else "_already_create_accumulater"


def plain_key(key: str) -> str:
    """A key without the counts that Paddle raises when a process uses one name twice."""
    return re.sub(r"(_fp32_master)_\d+|_\d+$", r"\1_0", key)


def entries(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The tensors of a state dict by `Slot.key`."""
    found = {plain_key(key): value for key, value in state_dict.items() if key not in NOT_TENSORS}
    return found | {f"{name}_fp32_master_0": value for name, value in state_dict.get("master_weights", {}).items()}


class Tables:
    """The optimizer's own record of its state. Its `state_dict`, its operator and fleet's wrappers all read it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def loaded(self) -> bool:
        """Whether a checkpoint's state is waiting for the first step."""
        return bool(self._optimizer._accumulators_holder)

    def contents(self) -> dict[str, Any]:
        return {key: table[name] for key, table, name in self._places()}

    def remove(self, keys: set[str]) -> dict[str, Any]:
        return {key: table.pop(name) for key, table, name in list(self._places()) if key in keys}

    def move(self, mover: Callable[[Tensor], Tensor], keys: set[str]) -> None:
        for key, table, name in list(self._places()):
            if key in keys and isinstance(table[name], Tensor):
                moved = meshes.like(table[name], mover(local(table[name])))
                moved.name, table[name] = table[name].name, moved

    def load(self, set_state_dict: Callable[..., None], state_dict: dict[str, Any]) -> None:
        """Runs the stock `set_state_dict` as on a new optimizer, where it files the tensors and copies nothing."""
        optimizer = self._optimizer
        masters = dict(state_dict.get("master_weights", {}))
        with replaced(optimizer, _accumulators={}):
            set_state_dict({**state_dict, "master_weights": masters})
        optimizer._accumulators.clear()
        getattr(optimizer, _created_name(optimizer)).clear()

    def enter(self, param: Tensor, state: Sequence[tuple[Slot, Tensor]]) -> None:
        state = [(slot, view if slot.own_shape == slot.shape else meshes.like(param, view)) for slot, view in state]
        _fill(self._optimizer._accumulators, self._optimizer._master_weights, state)
        getattr(self._optimizer, _created_name(self._optimizer)).add(param.name)

    def showing(self, state: Sequence[tuple[Slot, Tensor]]) -> AbstractContextManager[None]:
        """For a while, the tables hold `state` and nothing else."""
        accumulators: dict[str, dict[str, Tensor]] = defaultdict(dict)
        masters: dict[str, Tensor] = {}
        _fill(accumulators, masters, state)
        return replaced(self._optimizer, _accumulators=accumulators, _master_weights=masters)

    def _places(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        optimizer = self._optimizer
        for name in optimizer._accumulators_holder:
            yield plain_key(name), optimizer._accumulators_holder, name
        for table in optimizer._accumulators.values():
            for name, tensor in table.items():
                yield plain_key(tensor.name), table, name
        for name in optimizer._master_weights:
            yield f"{name}_fp32_master_0", optimizer._master_weights, name


def _fill(accumulators: dict[str, Any], masters: dict[str, Tensor], state: Sequence[tuple[Slot, Tensor]]) -> None:
    for slot, tensor in state:
        tensor.name = slot.key
        (masters if slot.name == MASTER else accumulators[slot.table])[slot.owner] = tensor
