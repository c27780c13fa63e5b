"""Ways to hear what a layer does, none of which a copy of the layer inherits."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat import callers
from trainer_plugins.patches import Patches, unpatched

OnRead = Callable[[int], None]  # gets the tensor's `id`, so that it can count the references that others have to it

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_post_hooks")


class _Hook(partial):
    """One of ours."""


def before_forward(layer: Layer, hook: Callable[[Layer, Any], None], patches: Patches) -> None:
    patches.also(layer.register_forward_pre_hook(_Hook(hook)).remove)
    keep_copies_plain(layer, patches)


def after_forward(layer: Layer, hook: Callable[[Layer, Any, Any], None], patches: Patches) -> None:
    patches.also(layer.register_forward_post_hook(_Hook(hook)).remove)
    keep_copies_plain(layer, patches)


def keep_copies_plain(layer: Layer, patches: Patches) -> None:
    patches.wrap(layer, "__getstate__", _plain_state)


def _plain_state(original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    state = unpatched(original())
    for table in _HOOK_TABLES:
        state[table] = OrderedDict(item for item in state[table].items() if not isinstance(item[1], _Hook))
    return state


def _is_describing() -> bool:
    """Whether a layer reads its attribute only to print its shape."""
    reader = sys._getframe(2).f_back
    return reader is not None and reader.f_code.co_name == "extra_repr" and callers.in_framework(reader)


class _Watched(OrderedDict):
    on_read: OnRead | None = None

    def __getitem__(self, name: str) -> Any:
        if self.on_read is not None and not _is_describing():
            self.on_read(id(super().__getitem__(name)))
        return super().__getitem__(name)

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self._listed())

    def _listed(self) -> list[tuple[str, Any]]:
        return [(name, dict.__getitem__(self, name)) for name in self]


class _Parameters(_Watched):
    """Listing a layer's parameters is no read, but going over a `ParameterList` is."""

    def items(self) -> Any:
        return self._listed()

    def values(self) -> Any:
        return _View(self, self.__getitem__) if sys._getframe(1).f_code.co_name == "__iter__" else dict.values(self)


class _StateDict(_Watched):
    """Paddle's and the trainers' own code goes over one only to pass the tensors on, or to call their methods."""

    def __getitem__(self, name: str) -> Any:
        return dict.__getitem__(self, name) if callers.in_library(sys._getframe(1)) else super().__getitem__(name)

    def get(self, name: str, default: object = None) -> Any:
        is_read = name in self and not callers.in_library(sys._getframe(1))
        return super().__getitem__(name) if is_read else dict.get(self, name, default)

    def items(self) -> Any:
        if callers.in_library(sys._getframe(1)):
            return self._listed()
        return _View(self, lambda name: (name, _Watched.__getitem__(self, name)))

    def values(self) -> Any:
        if callers.in_library(sys._getframe(1)):
            return [value for _, value in self._listed()]
        return _View(self, super().__getitem__)


class _View:
    def __init__(self, names: OrderedDict, entry: Callable[[str], object]) -> None:
        self._names, self._entry = names, entry

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[object]:
        return map(self._entry, self._names)


def watch_attributes(layer: Layer, on_read: OnRead, patches: Patches) -> None:
    """Calls `on_read` whenever code says `layer.<parameter>` or `layer.<buffer>`."""
    watched = {table: _Parameters(vars(layer)[table]) for table in ("_parameters", "_buffers")}
    for table in watched.values():
        table.on_read = on_read
    vars(layer).update(watched)
    patches.also(lambda: vars(layer).update({name: OrderedDict(table.items()) for name, table in watched.items()}))


def watch_state_dict(layer: Layer, on_read: OnRead, patches: Patches) -> None:
    """Calls `on_read` whenever code takes an entry out of a `layer.state_dict()`."""

    def state_dict(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        found = original(*args, **kwargs)
        if type(found) is not OrderedDict or args or kwargs.get("destination") is not None:
            return found
        watched = _StateDict(found)
        watched.on_read = on_read
        return watched

    patches.wrap(layer, "state_dict", state_dict)
    keep_copies_plain(layer, patches)
