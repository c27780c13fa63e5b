"""What the rewrites have done to a program, and keeping its scope in step with that when weights are loaded."""

from dataclasses import dataclass, field
from typing import Any

import paddle

from trainer_plugins.compat.paddle import pir, static_io, tensors
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.paddle.pir import Operation, Program, Value


@dataclass
class HalfCopy:
    value: Value
    write: Operation  # the one that renews it in each step
    owner: int | None = None  # the rank that broadcasts it, if it is sharded
    shared: list[Value] = field(default_factory=list)  # then the parameter and its state, which only that rank holds


class Ledger:
    def __init__(self) -> None:
        self.halves: dict[str, HalfCopy] = {}  # by the parameter's name
        self.on_host: set[str] = set()
        self.hidden: set[int] = set()  # operators whose variables no checkpoint has
        self.broadcast: set[tuple[str, Ranks]] = set()  # at startup
        self.ranks: Ranks | None = None
        self.attic = pir.Attic()

    @staticmethod
    def of(program: Program) -> "Ledger":
        if static_io.attached(program) is None:
            static_io.attach(program, Ledger())
        return static_io.attached(program)

    def is_hidden(self, value: Value) -> bool:
        return value.get_defining_op().id() in self.hidden

    def before_save(self) -> list[Value]:
        """Every rank has to save: each gets the others' variables, in host memory."""
        with pir.eagerly():
            for half in self.halves.values():
                for value in half.shared:
                    whole = self._from_owner(half, pir.scope_tensor(value.name), value)
                    if not self._owns(half):
                        pir.set_scope_tensor(value.name, whole.cpu())
        return self._foreign()

    def after_save(self) -> None:
        for value in self._foreign():
            pir.clear_scope_tensor(value.name)

    def after_load(self) -> None:
        """Puts offloaded variables on the host, and casts the half copies from the weights as they now are."""
        with pir.eagerly():
            for name in self.on_host:
                tensor = pir.scope_tensor(name)
                if tensor is not None and not tensors.on_host(tensor):
                    pir.set_scope_tensor(name, tensor.cpu())
            for name, half in self.halves.items():
                weights = pir.scope_tensor(name) if self._owns(half) else None
                copy = None if weights is None else _on_device(weights).astype(half.value.dtype)
                pir.set_scope_tensor(half.value.name, self._from_owner(half, copy, half.value))

    def _owns(self, half: HalfCopy) -> bool:
        return self.ranks is None or half.owner in (None, self.ranks.rank)

    def _foreign(self) -> list[Value]:
        return [value for half in self.halves.values() if not self._owns(half) for value in half.shared]

    def _from_owner(self, half: HalfCopy, own: Any, like: Value) -> Any:
        if self.ranks is None or half.owner is None:
            return own
        tensor = _on_device(own) if self._owns(half) else paddle.empty(like.shape, like.dtype)
        self.ranks.broadcast(tensor, half.owner)
        return tensor


def _on_device(tensor: Any) -> Any:
    return paddle.to_tensor(tensor, place=paddle.get_device())
