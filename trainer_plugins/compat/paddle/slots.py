"""The state that an optimizer keeps for a parameter, and the tables in which it keeps it."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import paddle

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import callers, meshes
from trainer_plugins.compat.paddle.optimizers import Group, Optimizer, current_block, replaced
from trainer_plugins.compat.paddle.tensors import Tensor, dtype_name, local, own_shape
from trainer_plugins.planning.specs import MASTER

_MASTER_SUFFIX = "_fp32_master_0"
NOT_TENSORS = ("master_weights", "LR_Scheduler")

StateDict = dict[str, Any]  # an optimizer's: tensors by name, and the two entries of NOT_TENSORS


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


class Declarations:
    """What the optimizer would create for a parameter. Nothing is allocated, and the optimizer is left as it was."""

    def __init__(self, optimizer: Optimizer) -> None:
        # Entering a group overwrites the optimizer's options, so it is a copy that is asked.
        self._probe = object.__new__(type(optimizer))
        vars(self._probe).update(
            vars(optimizer), _add_accumulator=self._accumulator, _create_master_weight=self._master
        )
        setattr(self._probe, _created_name(optimizer), set())
        self._block = current_block()

    def of(self, group: Group, param: Tensor) -> list[Slot]:
        self._found: list[Slot] = []
        self._whole, self._own = tuple(param.shape), tuple(own_shape(param))
        getattr(self._probe, _created_name(self._probe)).clear()
        type(self._probe)._create_accumulators(self._probe, self._block, group.argument([param]))
        return self._found

    def _master(self, param: Tensor) -> SimpleNamespace:
        key = f"{param.name}{_MASTER_SUFFIX}"
        self._found.append(Slot(MASTER, MASTER, param.name, key, self._whole, self._own, "float32", 0.0, 1))
        return SimpleNamespace(name=key, dtype=paddle.float32, shape=param.shape)

    def _accumulator(
        self,
        name: str,
        param: Tensor,
        dtype: object = None,
        fill_value: float = 0.0,
        shape: Sequence[int] | None = None,
        type: object = None,
        device: str | None = None,
    ) -> None:
        table = name if self._probe._name is None else f"{self._probe._name}_{name}"
        dims = tuple(param.shape if shape is None else shape)
        width, rest = divmod(math.prod(dims), math.prod(self._whole))
        width = 0 if rest or (shape is not None and dims == (1,)) else width
        key, stored = f"{param.name}_{table}_0", dtype_name(dtype or param.dtype)
        part = self._own if width and dims == self._whole else dims
        slot = Slot(name, table, param.name, key, dims, part, stored, float(fill_value), width, on_cpu=device == "cpu")
        self._found.append(slot)


def is_extra(key: str) -> bool:
    """A unified checkpoint lists fp32 weights among the master weights, and XPU builds add scale values."""
    return key.endswith((_MASTER_SUFFIX, ".SCALE_VALUE")) or key == "StructuredToParameterName@@"


def _created_name(optimizer: Optimizer) -> str:
    name = "_already_create_accumulator"
    return name if hasattr(optimizer, name) else "_already_create_accumulater"


def plain_key(key: str) -> str:
    """A key without the counts that Paddle raises when a process uses one name twice."""
    return re.sub(r"(_fp32_master)_\d+|_\d+$", r"\1_0", key)


def entries(state_dict: StateDict) -> dict[str, Any]:
    """The tensors of a state dict by `Slot.key`."""
    found = {plain_key(key): value for key, value in state_dict.items() if key not in NOT_TENSORS}
    return found | {f"{name}{_MASTER_SUFFIX}": value for name, value in state_dict.get("master_weights", {}).items()}


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    def noting(table: "_Watched", *args: Any) -> Any:
        frame = sys._getframe(1)
        is_listing = frame.f_code.co_name == names.OPTIMIZER_STATE_DICT and callers.in_framework(frame)
        if frame.f_globals is not globals():
            table.is_used |= not is_listing
            table.before_use()
            if not callers.in_library(frame):
                table.before_users_code()
        return method(table, *args)

    return noting


class _Watched(defaultdict):
    """One of the optimizer's tables, which notes whether other code has used it."""

    is_used = False
    before_use: Callable[[], None]
    before_users_code: Callable[[], None]

    def __reduce__(self) -> Any:
        self.before_use()
        return dict, (dict(dict.items(self)),)


for _name in ("__getitem__", "__setitem__", "__delitem__", "get", "items", "values", "pop", "clear", "update", "copy"):
    setattr(_Watched, _name, _noting(getattr(defaultdict, _name)))


class StateTables:
    """The optimizer's own record of its state. Its `state_dict`, its operator and fleet's wrappers all read it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def loaded(self) -> bool:
        """Whether a checkpoint's state is waiting for the first step."""
        return bool(self._optimizer._accumulators_holder)

    def watch(self, before_use: Callable[[], None], before_users_code: Callable[[], None]) -> None:
        self._optimizer._accumulators = _Watched(dict, self._optimizer._accumulators)
        self._optimizer._master_weights = _Watched(None, self._optimizer._master_weights)
        for table in (self._optimizer._accumulators, self._optimizer._master_weights):
            table.before_use, table.before_users_code = before_use, before_users_code

    def are_used(self) -> bool:
        """Whether other code has looked into the tables since `watch`, or has replaced them."""
        tables = self._optimizer._accumulators, self._optimizer._master_weights
        return any(not isinstance(table, _Watched) or table.is_used for table in tables)

    def find(self, slot: Slot) -> Tensor | None:
        optimizer = self._optimizer
        table = optimizer._master_weights if slot.name == MASTER else optimizer._accumulators.get(slot.table, {})
        return table.get(slot.owner)

    def contents(self) -> dict[str, Any]:
        return {key: table[name] for key, table, name in self._places()}

    def remove(self, keys: set[str]) -> dict[str, Any]:
        return {key: table.pop(name) for key, table, name in list(self._places()) if key in keys}

    def move(self, mover: Callable[[Tensor], Tensor], keys: set[str]) -> None:
        for key, table, name in list(self._places()):
            if key in keys and isinstance(table[name], Tensor):
                moved = meshes.like(table[name], mover(local(table[name])))
                moved.name, table[name] = table[name].name, moved

    def load(self, set_state_dict: Callable[..., None], state_dict: StateDict) -> None:
        """Runs the stock `set_state_dict` as on a new optimizer, where it files the tensors and copies nothing."""
        optimizer = self._optimizer
        masters = dict(state_dict.get("master_weights", {}))
        with replaced(optimizer, _accumulators={}):
            set_state_dict({**state_dict, "master_weights": masters})
        optimizer._accumulators.clear()
        getattr(optimizer, _created_name(optimizer)).clear()

    def enter(self, param: Tensor, slot: Slot, tensor: Tensor) -> None:
        _fill(self._optimizer._accumulators, self._optimizer._master_weights, [(slot, tensor)])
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
            yield f"{name}{_MASTER_SUFFIX}", optimizer._master_weights, name


def _fill(accumulators: dict[str, Any], masters: dict[str, Tensor], state: Sequence[tuple[Slot, Tensor]]) -> None:
    for slot, tensor in state:
        tensor.name = slot.key
        (masters if slot.name == MASTER else accumulators.setdefault(slot.table, {}))[slot.owner] = tensor
