"""Lets our hooks on saved tensors share Paddle's one place for such hooks with those of other code.

Note [One pair of hooks]
Paddle allows one pair of hooks in the process, and both the user's `saved_tensors_hooks` and non-reentrant `recompute`
want it. So the two functions that set and clear the pair are wrapped, from the first offload of activations on. They
note the other code's pair. While `around` runs, Paddle gets a pair that we have built from that one, and afterwards it
has the other code's own again.
"""

import gc
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from paddle.autograd import saved_tensors_hooks
from paddle.base import core

from trainer_plugins.patches import Patches

T = TypeVar("T")
Arguments = tuple[object, ...]

_register, _reset = core.eager.register_saved_tensors_hooks, core.eager.reset_saved_tensors_hooks


class Hooks(NamedTuple):
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]

    def recomputed_arguments(self) -> Arguments | None:
        """If these are the hooks of a non-reentrant `recompute`: the tuple in which it keeps its function's arguments.

        Paddle and both trainers each have their own such `recompute`. All call `function(*args)` again in `unpack`.
        """
        names = getattr(getattr(self.unpack, "__code__", None), "co_freevars", ())
        if {"function", "args", "holder_list"} <= set(names):
            return self.unpack.__closure__[names.index("args")].cell_contents  # type: ignore[index]
        return None


Combine = Callable[[Hooks | None], Hooks]  # from the other code's pair, if there is one, to the pair that Paddle gets


class _Place:
    def __init__(self) -> None:
        self.theirs = _found_in_place()
        self.combine: Combine | None = None
        patches = Patches()
        patches.wrap(core.eager, "register_saved_tensors_hooks", self._on_register)
        patches.wrap(core.eager, "reset_saved_tensors_hooks", lambda _: self.fill(None, self.combine))

    def fill(self, theirs: Hooks | None, combine: Combine | None) -> None:
        self.theirs, self.combine = theirs, combine
        _reset()
        if hooks := combine(theirs) if combine else theirs:
            _register(*hooks)

    def _on_register(self, original: Callable[..., None], pack: Callable, unpack: Callable) -> None:
        if self.theirs:
            original(pack, unpack)  # raises, as it would without us
        self.fill(Hooks(pack, unpack), self.combine)


_place = cache(_Place)


def around(combine: Combine, action: Callable[[], T]) -> T:
    """Calls `action` with our hooks in place. Hooks that are left on would keep the process from ever exiting."""
    place = _place()
    before = place.theirs, place.combine
    try:
        place.fill(place.theirs, combine)
        result = action()
        place.fill(place.theirs, before[1])
    except BaseException:  # not `finally`, which Ctrl-C could cut short
        place.fill(*before)
        raise
    return result


def _found_in_place() -> Hooks | None:
    """Those of a `with` block that began before we looked. Such a block holds its `__exit__` method until it ends."""
    try:
        _register(id, id)
    except ValueError:
        for found in gc.get_objects():
            if type(found) is MethodType and found.__func__ is saved_tensors_hooks.__exit__:
                return Hooks(found.__self__.pack_hook, found.__self__.unpack_hook)  # type: ignore[attr-defined]
        raise RuntimeError(
            "--offload_activations found hooks on saved tensors that it cannot call. Set them with "
            "`with paddle.autograd.saved_tensors_hooks(...)`."
        ) from None
    _reset()
    return None
