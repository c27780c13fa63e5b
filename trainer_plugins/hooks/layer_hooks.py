"""Ways to hear what a layer does, none of which a copy of the layer inherits."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from paddle.nn import Layer

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import callers
from trainer_plugins.foundation.patches import Patches, unpatched

T = TypeVar("T")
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


def around_call(layer: Layer, wrapper: Callable[..., Any], patches: Patches) -> None:
    """`wrapper(original, ...)` runs in place of each call of the layer, with all its hooks.

    Unlike a pair of hooks it also sees an exception. Unlike a wrapper of `forward`, `to_static` does not take it for
    the layer's code. Paddle goes through this method only for a layer that has a hook, so it gets an idle one.
    """
    patches.wrap(layer, "_dygraph_call_func", wrapper)
    patches.also(layer.register_forward_pre_hook(_idle).remove)
    keep_copies_plain(layer, patches)


def as_call_of(layer: Layer, action: Callable[..., T], *inputs: Any) -> T:
    """Runs `action` inside the wrapper of `around_call`, if the layer has one, in place of the layer's own code."""
    wrapper = getattr(vars(layer).get("_dygraph_call_func"), "around", None)
    return wrapper(action, *inputs) if wrapper else action(*inputs)


def _idle(layer: Layer, inputs: object) -> None:
    return None


def has_foreign(layer: Layer) -> bool:
    return not all(_is_ours(hook) for table in _HOOK_TABLES for hook in vars(layer)[table].values())


def _is_ours(hook: object) -> bool:
    return hook is _idle or isinstance(hook, _Hook)


def keep_copies_plain(layer: Layer, patches: Patches) -> None:
    patches.wrap(layer, "__getstate__", _plain_state)


def _plain_state(original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    return plain_attributes(original())


def plain_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Those of a layer, without our patches and hooks."""
    state = unpatched(attributes)
    for table in _HOOK_TABLES:
        state[table] = OrderedDict(item for item in state[table].items() if not _is_ours(item[1]))
    return state


class _Watched(OrderedDict):
    on_read: OnRead = staticmethod(lambda identity: None)  # a copy, as from `|`, is not watched

    def __getitem__(self, name: str) -> Any:
        self.on_read(id(dict.__getitem__(self, name)))
        return dict.__getitem__(self, name)

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self._listed())

    def _listed(self) -> list[tuple[str, Any]]:
        return [(name, dict.__getitem__(self, name)) for name in self]


class _Parameters(_Watched):
    """Listing a layer's parameters is no read, but going over a `ParameterList` is."""

    on_list: Callable[[Iterable[Any]], None] = staticmethod(lambda tensors: None)

    def items(self) -> Any:
        self.on_list(dict.values(self))
        return self._listed()

    def values(self) -> Any:
        is_read = sys._getframe(1).f_code.co_name == names.LIST_ITERATOR
        return _View(self, self.__getitem__) if is_read else dict.values(self)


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
    def __init__(self, keys: OrderedDict, entry: Callable[[str], object]) -> None:
        self._names, self._entry = keys, entry

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[object]:
        return map(self._entry, self._names)


def watch_attributes(layer: Layer, on_read: OnRead, on_list: Callable[[Iterable[Any]], None], patches: Patches) -> None:
    """Calls `on_read` whenever code says `layer.<parameter>` or `layer.<buffer>`, and `on_list` when it lists them."""
    watched = {table: _Parameters(vars(layer)[table]) for table in ("_parameters", "_buffers")}
    for table in watched.values():
        table.on_read, table.on_list = on_read, on_list
    vars(layer).update(watched)
    patches.also(lambda: vars(layer).update({name: OrderedDict(table.items()) for name, table in watched.items()}))


def watch_state_dict(layer: Layer, on_read: OnRead, patches: Patches) -> None:
    """Calls `on_read` whenever code takes an entry out of a `layer.state_dict()`."""
    names.require(names.Feature.STREAMING)  # every layer that may have an absent weight comes here

    def state_dict(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        found = original(*args, **kwargs)
        if type(found) is not OrderedDict or args or kwargs.get("destination") is not None:
            return found
        watched = _StateDict(found)
        watched.on_read = on_read
        return watched

    patches.wrap(layer, "state_dict", state_dict)
    keep_copies_plain(layer, patches)
