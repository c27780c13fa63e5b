"""Methods replaced on single objects, in a way that can be undone."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import isfunction
from typing import Any

_ABSENT = object()
_OVER_THE_CLASS = "wraps_the_method_of_the_class"
_COVERS = "covers_the_attribute"


def is_foreign(owner: object, name: str) -> bool:
    """Whether other code has set `name` on `owner` itself, whether or not one of our wrappers now covers it."""
    value = vars(owner).get(name, _ABSENT)
    return value is not _ABSENT and not (isfunction(value) and getattr(value, _OVER_THE_CLASS, False))


def unpatched(attributes: dict[str, Any]) -> dict[str, Any]:
    """An object's attributes as they would be without our wrappers."""
    found = {}
    for name, value in attributes.items():
        while isfunction(value) and hasattr(value, _COVERS):
            value = getattr(value, _COVERS)
        if value is not _ABSENT:
            found[name] = value
    return found


@dataclass
class _Patch:
    owner: object
    name: str
    before: object
    value: object = None
    in_force: bool = True


class Patches:
    def __init__(self) -> None:
        self._made: dict[tuple[int, str], _Patch] = {}
        self._others: list[Callable[[], object]] = []

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """From now on `owner.name(...)` calls `wrapper(original, ...)`. A second call for one method does nothing."""
        if (id(owner), name) in self._made:
            return
        original = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if patch.in_force else original(*args, **kwargs)

        setattr(method, _OVER_THE_CLASS, not is_foreign(owner, name))
        setattr(method, _COVERS, vars(owner).get(name, _ABSENT))
        self.set(owner, name, method)
        patch = self._made[id(owner), name]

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
            patch.in_force = False
            own = vars(patch.owner)
            if own.get(patch.name) is patch.value:
                del own[patch.name]
                if patch.before is not _ABSENT:
                    own[patch.name] = patch.before
