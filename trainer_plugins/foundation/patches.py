"""Methods replaced on single objects, in a way that can be undone."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any

_ABSENT = object()


class _Wrapper:
    """Calls `around(original, ...)`, and answers every question about itself as `original` would.

    Trainers choose what to pass to a method by its signature, so a wrapper that hid it would change the training.
    """

    # In slots, so that other code's `functools.wraps` does not copy them and pass for ours.
    __slots__ = ("__dict__", "__weakref__", "around", "covered", "place")

    def __init__(self, original: Callable[..., Any], around: Callable[..., Any], covered: object = _ABSENT) -> None:
        self.around: Callable[..., Any] | None = around  # None once it is undone
        self.covered = covered  # the instance's attribute that it has replaced
        self.place: tuple[object, str] | None = None  # an instance and a name, if `original` is a method of its class
        update_wrapper(self, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Other code may patch the class later, and has to be heard as it would be without us.
        place = self.place
        original = getattr(type(place[0]), place[1]).__get__(place[0]) if place else self.__wrapped__
        return self.around(original, *args, **kwargs) if self.around else original(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """A bound method lends its function's attributes, among which may be a signature that still has `self`."""
        return inspect.signature(self.__wrapped__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`to_static` compiles the function of a `forward` that is a method, and so goes round our wrapper."""
        is_forward = self.__dict__.get("__name__") == "forward" and isinstance(self.__wrapped__, MethodType)
        return MethodType if is_forward else type(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __deepcopy__(self, memo: object) -> "_Wrapper":
        return self  # like a function


class overriding:
    """Decorates a mixin's method, which then shows the signature of the one that it overrides, or is absent with it."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __set_name__(self, mixin: type, name: str) -> None:
        self._mixin: Any = mixin
        self._name = name

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if owner is self._mixin:
            return self._method
        overridden = getattr(super(self._mixin, owner if instance is None else instance), self._name)
        method = self._method if instance is None else partial(self._method, instance)
        return _Wrapper(overridden, lambda _, /, *args, **kwargs: method(*args, **kwargs))


def is_foreign(owner: object, name: str) -> bool:
    """Whether other code has set `name` on `owner` itself, whether or not one of our wrappers now covers it."""
    return _uncovered(vars(owner).get(name, _ABSENT)) is not _ABSENT


def unpatched(attributes: dict[str, Any]) -> dict[str, Any]:
    """An object's attributes as they would be without our wrappers."""
    return {name: own for name, value in attributes.items() if (own := _uncovered(value)) is not _ABSENT}


def _uncovered(value: object) -> object:
    while type(value) is _Wrapper:
        value = value.covered
    return value


@dataclass
class _Patch:
    owner: object
    name: str
    before: object
    value: object = None


class Patches:
    """They hold until `undo`, or until the end of a `with` block on them."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, str], _Patch] = {}
        self._others: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        return

    def __exit__(self, *error: object) -> None:
        self.undo()

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """From now on `owner.name(...)` calls `wrapper(original, ...)`. A second call for one method does nothing."""
        if (id(owner), name) not in self._made:
            method = _Wrapper(getattr(owner, name), wrapper, vars(owner).get(name, _ABSENT))
            if method.covered is _ABSENT and inspect.isfunction(inspect.getattr_static(type(owner), name, None)):
                method.place = owner, name
            self.set(owner, name, method)

    def wrap_in_class(self, owner: type, name: str, wrapper: Callable[..., Any]) -> None:
        """The same for a method or a class method. `wrapper` gets the instance or the class after the original."""
        before = vars(owner)[name]
        original = before.__func__ if isinstance(before, classmethod) else before
        method = wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        setattr(owner, name, classmethod(method) if isinstance(before, classmethod) else method)
        self.also(partial(setattr, owner, name, before))

    def set(self, owner: object, name: str, value: object) -> None:
        patch = self._made.setdefault((id(owner), name), _Patch(owner, name, vars(owner).get(name, _ABSENT)))
        patch.value = vars(owner)[name] = value

    def also(self, undo: Callable[[], object]) -> None:
        """Something else to call when the patches are undone."""
        self._others.append(undo)

    def undo(self) -> None:
        """Where other code has since wrapped a method, its wrapper stays, and ours only passes calls on."""
        while self._others:
            self._others.pop()()
        while self._made:
            _, patch = self._made.popitem()
            if type(patch.value) is _Wrapper:
                patch.value.around = None
            own = vars(patch.owner)
            if own.get(patch.name) is patch.value:
                del own[patch.name]
                before = patch.before
                while type(before) is _Wrapper and before.around is None:  # one of ours that has been undone meanwhile
                    before = before.covered
                if before is not _ABSENT:
                    own[patch.name] = before


class SharedPatches:
    """They hold while anyone needs them. Micro-batches that run side by side come and go in any order."""

    def __init__(self, make: Callable[[Patches], None]) -> None:
        self._make, self._patches = make, Patches()
        self._holders: set[object] = set()

    @contextmanager
    def held(self) -> Iterator[None]:
        holder = object()
        try:
            self._holders.add(holder)
            if len(self._holders) == 1:
                self._make(self._patches)
            yield
        finally:
            self._holders.discard(holder)
            if not self._holders:
                self._patches.undo()
