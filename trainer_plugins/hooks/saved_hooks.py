"""Lets our hooks on saved tensors share Paddle's one place for such hooks with those of other code.

Note [One pair of hooks]
Paddle allows one pair of hooks in the process, and both the user's `saved_tensors_hooks` and non-reentrant `recompute`
want it. So the two functions that set and clear the pair are wrapped, from the first use of ours on. They
note the other code's pair. While `around` runs, Paddle gets a pair that we have built from that one, and afterwards it
has the other code's own again.
"""

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple, Protocol, TypeVar

from paddle.autograd import saved_tensors_hooks
from paddle.base import core

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import modes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import hook_errors, saved_tensors
from trainer_plugins.hooks.saved_tensors import Form, Packed, PackedShape, PackedTensor, PackedWeight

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
        closure = getattr(getattr(self.unpack, "__code__", None), "co_freevars", ())
        if names.RECOMPUTE_CLOSURE.issubset(closure):
            position = closure.index(names.RECOMPUTE_ARGUMENTS)
            return self.unpack.__closure__[position].cell_contents  # type: ignore[index]
        return None

    def recompute(self) -> bool:
        """Whether they are a non-reentrant `recompute`'s. It keeps no tensor of which the packed form was dropped."""
        return names.RECOMPUTE_HOLDERS in getattr(getattr(self.pack, "__code__", None), "co_freevars", ())


class Saver(Protocol):
    """Keeps some of the tensors that operators save in a way of its own."""

    def pack(self, tensor: Tensor, *, is_checked: bool) -> Packed | None:
        """None leaves the tensor to the next saver. With `is_checked`, reading it fails after a change in place."""

    def pack_first(self, tensor: Tensor, *, is_checked: bool) -> Packed | None:
        """The same for what is not to be kept as a weight is, nor to be recomputed."""
        return None

    def adapt(self, theirs: Hooks) -> Hooks:
        """Other code is putting its hooks in place."""
        return theirs


class _Place:
    def __init__(self) -> None:
        self.theirs = _found_in_place()
        self.savers: tuple[Saver, ...] = ()
        patches = Patches()
        patches.wrap(core.eager, "register_saved_tensors_hooks", self._on_register)
        patches.wrap(core.eager, "reset_saved_tensors_hooks", lambda _: self.fill(None, self.savers))

    def fill(self, theirs: Hooks | None, savers: tuple[Saver, ...]) -> None:
        self.theirs, self.savers = theirs, savers
        _reset()
        if savers:
            combined = _Combined(theirs, savers)
            _put_in_place(*map(hook_errors.noting, _keeping_offsets(Hooks(combined.pack, combined.unpack))))
        elif theirs:
            _put_in_place(*_keeping_offsets(theirs))

    def _on_register(self, original: Callable[..., None], pack: Callable, unpack: Callable) -> None:
        if not modes.has_gradients():  # Paddle ignores them then
            return
        if self.theirs:
            original(pack, unpack)  # raises, as it would without us
        theirs = Hooks(pack, unpack)
        for saver in self.savers:
            theirs = saver.adapt(theirs)
        self.fill(theirs, self.savers)


_place = cache(_Place)


def _put_in_place(pack: Callable, unpack: Callable) -> None:
    """Paddle ignores hooks that are set while gradients are off, which would lose those around a `no_grad`."""
    had_gradients = modes.has_gradients()
    try:
        modes.set_gradients(True)
        _register(pack, unpack)
    finally:
        modes.set_gradients(had_gradients)


def watch() -> None:
    """From now on weights may be views of larger buffers, whatever hooks other code has. See Note [Saved offsets]."""
    _place()


def around(saver: Saver, action: Callable[[], T], *, is_first: bool = False) -> T:
    """Calls `action` with the saver in place. Hooks that are left on would keep the process from ever exiting."""
    place = _place()
    theirs, savers = place.theirs, place.savers
    try:
        place.fill(theirs, (saver, *savers) if is_first else (*savers, saver))
        result = action()
        place.fill(place.theirs, savers)
    except BaseException:  # not `finally`, which Ctrl-C could cut short
        place.fill(theirs, savers)
        raise
    return result


def join(saver: Saver) -> None:
    """Puts it before the others, until `leave`."""
    place = _place()
    if saver not in place.savers:
        place.fill(place.theirs, (saver, *place.savers))


def leave(saver: Saver) -> None:
    place = _place()
    place.fill(place.theirs, tuple(one for one in place.savers if one is not saver))


def set_aside() -> Callable[[], object]:
    """See Note [Waves]."""
    place = _place()
    if not (place.theirs or place.savers):
        return lambda: None
    put_back = partial(place.fill, place.theirs, place.savers)
    place.fill(None, ())
    return put_back


def has_foreign() -> bool:
    """Whether other code has hooks in place."""
    return _place().theirs is not None


# Note [Saved offsets]
# Of the tensor that an unpack hook returns, Paddle takes only the allocation, and reads it at the offset that the saved
# tensor had. A stock weight's is always 0. Ours lie inside a group's or a block's buffer, and may lie elsewhere by the
# backward pass, or come back from the user's hook as a copy. The node would then read a neighbour's values. So the
# offset is packed too, and a tensor that returns with another one is copied to where Paddle will look.
@dataclass(slots=True)
class _AtOffset:
    packed: object
    form: Form


def _keeping_offsets(hooks: Hooks) -> Hooks:
    def pack(value: object) -> object:
        if not (isinstance(value, Tensor) and value.is_dense() and Tensor._is_initialized(value)):
            return hooks.pack(value)
        if not (value.persistable or value.offset) or not tensors.has_memory(value):
            return hooks.pack(value)
        return _AtOffset(hooks.pack(value), saved_tensors.form_of(value))

    def unpack(packed: object) -> object:
        if not isinstance(packed, _AtOffset):
            return hooks.unpack(packed)
        value = hooks.unpack(packed.packed)
        return saved_tensors.at_offset(value, packed.form) if isinstance(value, Tensor) else value

    return Hooks(pack, unpack)


@dataclass(slots=True)
class _First:
    """What `pack_first` has made. The other code's hooks do not get it back."""

    packed: Packed


class _Combined:
    """The other code's hooks see each tensor first and last, and the savers get whatever tensors they make of it."""

    def __init__(self, theirs: Hooks | None, savers: tuple[Saver, ...]) -> None:
        self._theirs, self._savers = theirs, savers
        self._thread = threading.get_ident()  # Paddle also calls the hooks for the operators of other threads
        is_open = theirs is None or theirs.recompute()
        self._first = [one for one in savers if is_open and type(one).pack_first is not Saver.pack_first]

    def pack(self, value: object) -> object:
        for saver in self._first if self._first and self._thread == threading.get_ident() else ():
            if isinstance(value, Tensor) and (first := saver.pack_first(value, is_checked=self._theirs is None)):
                if self._theirs:  # `recompute` knows each saved tensor by how many came before it
                    self._theirs.pack(value)
                return _First(first)
        if self._theirs is None:
            return self._kept(value, is_checked=True)
        packed = self._theirs.pack(value)
        # An alias of a weight, as `refined_recompute` makes, would keep a streamed one on the device.
        if isinstance(value, Tensor) and value.persistable and isinstance(packed, Tensor):
            packed = value if tensors.are_alike(value, packed) else packed
        return self._kept(packed, is_checked=False)  # under hooks, Paddle checks nothing either

    def unpack(self, packed: object) -> object:
        if type(packed) is _First:
            return packed.packed.read()
        return self._theirs.unpack(_read(packed)) if self._theirs else _read(packed)

    def _kept(self, value: object, *, is_checked: bool) -> object:
        if type(value) is tuple or type(value) is list:
            return type(value)(self._kept(item, is_checked=False) for item in value)
        if not isinstance(value, Tensor):
            return value
        if saved_tensors.is_shape_only(value):
            return PackedShape(value)
        if value.persistable and value.is_leaf:
            return PackedWeight(value, is_checked=is_checked)
        for saver in self._savers if self._thread == threading.get_ident() else ():
            if packed := saver.pack(value, is_checked=is_checked):
                return packed
        return PackedTensor(value, is_checked=is_checked)


def _read(packed: object) -> object:
    if type(packed) is tuple or type(packed) is list:
        return type(packed)(map(_read, packed))
    return packed.read() if isinstance(packed, Packed) else packed


def _found_in_place() -> Hooks | None:
    """Those of a `with` block that began before we looked. Such a block holds its `__exit__` method until it ends."""
    try:
        _put_in_place(id, id)
    except ValueError:
        for found in gc.get_objects():
            if type(found) is MethodType and found.__func__ is saved_tensors_hooks.__exit__:
                return Hooks(found.__self__.pack_hook, found.__self__.unpack_hook)  # type: ignore[attr-defined]
        raise RuntimeError(
            "Hooks on saved tensors are in place that trainer_plugins cannot find. Set them with "
            "`with paddle.autograd.saved_tensors_hooks(...)`."
        ) from None
    _reset()
    return None
