"""An optimizer's parameters, each with the state that it would get."""

from typing import NamedTuple

from trainer_plugins import dtypes
from trainer_plugins.compat import slots, tensors
from trainer_plugins.compat.optimizers import Group, Optimizer
from trainer_plugins.compat.slots import Slot
from trainer_plugins.compat.tensors import Tensor


class Member(NamedTuple):
    param: Tensor
    group: int
    slots: list[Slot]

    @property
    def state_bytes(self) -> int:
        return tensors.count(self.param) * sum(slot.width * dtypes.itemsize(slot.dtype) for slot in self.slots)


def members_of(optimizer: Optimizer, groups: list[Group]) -> list[Member]:
    members: dict[int, Member] = {}
    for number, group in enumerate(groups):
        for param in group.params:
            if id(param) in members:
                raise ValueError(
                    f"The optimizer lists parameter {param.name} twice, so Paddle would update it twice a step. "
                    "List a tied parameter once."
                )
            if tensors.count(param):
                members[id(param)] = Member(param, number, slots.declared(optimizer, group, param))
    _refuse_shared_memory([member.param for member in members.values()])
    return list(members.values())


def _refuse_shared_memory(params: list[Tensor]) -> None:
    users: dict[int, Tensor] = {}
    for param in params:
        address = param.is_dense() and tensors.has_memory(param) and param.data_ptr()
        other = users.setdefault(address or id(param), param)
        if other is not param:
            raise ValueError(
                f"Parameters {other.name} and {param.name} share their memory, which these flags cannot keep. "
                "Tie them by using one parameter in both layers."
            )


def share_to_offload(everyone: list[Member], ratio: float) -> set[int]:
    """Whole parameters, by `id`, whose state comes closest to `ratio` of the bytes: the largest that fit first."""
    members = [m for m in everyone if not m.param.stop_gradient and getattr(m.param, "is_offload_opt", True)]
    room, chosen = ratio * sum(member.state_bytes for member in members), set()
    for member in sorted(members, key=lambda member: -member.state_bytes) if ratio else ():
        if member.state_bytes <= room:
            room -= member.state_bytes
            chosen.add(id(member.param))
    return chosen
