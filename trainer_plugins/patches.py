"""Methods replaced on single objects, in a way that can be undone."""

from collections.abc import Callable
from inspect import isfunction
from typing import Any

_ABSENT = object()
_OVER_THE_CLASS = "wraps_the_method_of_the_class"


def foreign_names(owner: Any) -> set[str]:
    """The names that other code has set on `owner` itself, whether or not one of our wrappers now covers them."""
    own = vars(owner).items()
    return {name for name, value in own if not (isfunction(value) and getattr(value, _OVER_THE_CLASS, False))}


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any, list[bool]]] = []
        self._others: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """From now on `owner.name(...)` calls `wrapper(original, ...)`. A second call for one method does nothing."""
        if any(made[0] is owner and made[1] == name for made in self._made):
            return
        original, in_force = getattr(owner, name), [True]

        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if in_force else original(*args, **kwargs)

        setattr(method, _OVER_THE_CLASS, name not in foreign_names(owner))
        self.set(owner, name, method, in_force)

    def set(self, owner: Any, name: str, value: Any, in_force: list[bool] | None = None) -> None:
        self._made.append((owner, name, vars(owner).get(name, _ABSENT), value, in_force or []))
        vars(owner)[name] = value

    def also(self, undo: Callable[[], object]) -> None:
        """Something else to call when the patches are undone."""
        self._others.append(undo)

    def undo(self) -> None:
        """Where other code has since wrapped a method, its wrapper stays, and ours only passes calls on."""
        while self._others:
            self._others.pop()()
        while self._made:
            owner, name, before, method, in_force = self._made.pop()
            in_force.clear()
            if vars(owner).get(name) is method:
                del vars(owner)[name]
                if before is not _ABSENT:
                    vars(owner)[name] = before
