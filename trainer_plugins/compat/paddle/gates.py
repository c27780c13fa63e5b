"""A call before each collective that other code starts on a process group.

A rank may need the others at any moment, say to read a sharded weight. They must not be waiting for it in a collective
of the trainer's or the user's meanwhile.
"""

import copy
import sys
import threading
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from trainer_plugins.compat import names

_GATE = "_trainer_plugins_gate"


def close(group: Group, members: Collection[int], gate: Callable[[], None] | None) -> None:
    """Puts `gate` before `group`, and before every other that has all of `members`. None takes it away."""
    for found in (group, *dist.collective._get_group_map().values(), dist.collective._get_global_group()):
        if found is group or set(members) <= set(found.ranks):
            vars(found)[_GATE] = gate and (gate, threading.get_ident())
            found.__class__ = _gated(_plain_class(found)) if gate else _plain_class(found)


def enter(group: Group) -> None:
    """Passes the group's gate, if it has one."""
    if (found := vars(group).get(_GATE)) and found[1] == threading.get_ident():
        found[0]()


def bypass(group: Group) -> Group:
    """The same group with no gate, for the collectives that the ranks have already agreed on."""
    twin = copy.copy(group)
    twin.__class__ = _plain_class(group)
    return twin


def _plain_class(group: Group) -> type:
    return getattr(group, "plain_class", type(group))


@cache
def _gated(base: type) -> type:
    def process_group(group: Group) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith(names.COLLECTIVES) and not caller.endswith(names.POINT_TO_POINT):
            enter(group)
        return group._pg

    return type(base.__name__, (base,), {"process_group": property(process_group), "plain_class": base})
