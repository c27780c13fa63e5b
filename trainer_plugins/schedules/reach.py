"""Finds all the code that a micro-batch can run, and all the state that the user's part of it can get at.

It starts at the trainer's `training_step` and goes by names. From an object it follows the attributes that some
function found so far names, whichever object that function may mean. From a function it follows the globals that it
names, its closure and its defaults. Paddle's and the trainers' own functions are not judged, and lead on only to
further code: what they do to the layers is seen as it happens (`snapshots.py`).
"""

import abc
import argparse
import enum
import logging
import re
import sys
import sysconfig
import typing
from collections import UserDict, deque, namedtuple
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer
from paddle.nn import Layer

from trainer_plugins.compat.paddle import callers, layers
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.patches import unpatched
from trainer_plugins.schedules import reading

_MOST_ITEMS, _LARGEST_ARRAY = 20_000, 1 << 20  # they are compared whenever a micro-batch stops
_LIBRARIES = frozenset((*sys.stdlib_module_names, "numpy", "einops", "trainer_plugins"))
_FINDS_BUFFERS = frozenset(("getattr", "buffers", "named_buffers", "_buffers", "state_dict"))
_RANDOM = ("random", "numpy.random")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CONTAINERS = (dict, list, set, deque)
_CONSTANT = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice, frozenset, enum.Enum, PurePath, re.Pattern),
    *(np.generic, np.dtype, np.ufunc, type(np.sum), paddle.dtype, paddle.base.core.Place, logging.Logger),
    # The members of a class that is written in C, and a named tuple's fields. Any state is in the instances.
    *(WrapperDescriptorType, MethodDescriptorType, ClassMethodDescriptorType, GetSetDescriptorType),
    type(vars(namedtuple("One", "one"))["one"]),
)
_PLAIN_BASES = (object, abc.ABC, typing.Generic, SimpleNamespace, argparse.Namespace, UserDict, tuple, *_CONTAINERS)
_ENTRIES = ("training_step", "forward", "backward", "train", "__call__", "__enter__", "__exit__", "__getattr__")
_NOT_RUN = frozenset(("__init__", "__new__", "__repr__", "__str__", "__init_subclass__", "__class_getitem__"))


class Doubt(Exception):
    """The order of the micro-batches might show. The message completes "because"."""


class Reach:
    """
    Raises:
        Doubt: Of the first such thing that it finds.
    """

    def __init__(self, trainer: AnyTrainer, model: Layer) -> None:
        self.layers: list[Layer] = []
        self.containers: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self.tensors: list[Tensor] = []
        self.cells: list[CellType] = []
        self.bindings: list[tuple[Mapping[str, object], str, object]] = []  # a namespace, a name, and its owner
        self.sets_items = False
        self.has_own_backward = False  # whether code of the user's runs in a backward pass that no forward pass has run
        self._trainer, self._items = trainer, 0
        self._named: set[str] = set()  # by the user's code
        self._called: set[str] = set(_ENTRIES)  # by any code
        self._stock_code: list[CodeType] = []
        self._seen: dict[int, object] = {}
        self._owners: list[tuple[object, Mapping[str, object], set[str]]] = []  # with the names not yet followed
        self._waiting: list[tuple[object, str]] = [(trainer, "the trainer"), (model, "the model")]
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.pop())
            self._follow_names()
        self._watch_written_buffers()

    def _visit(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, _CONSTANT) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if issubclass(kind, Layer):
            self._visit_layer(value)
        elif issubclass(kind, Tensor):
            self.tensors.append(value)
        elif kind is FunctionType:
            self._visit_function(value, is_of_py_layer=False)
        elif kind is MethodType:
            self._add((value.__func__, value.__self__), name)
        elif kind is BuiltinFunctionType:
            self._add([value.__self__] * (not callers.is_framework(_home(type(value.__self__)))), name)
        elif issubclass(kind, partial):
            if not _is_library(getattr(value.func, "__module__", ""), "trainer_plugins"):
                self._add((value.func, *value.args, *value.keywords.values()), name)
        elif kind is property:
            self._add((value.fget,), name)
        elif kind is staticmethod or kind is classmethod:
            self._add((value.__func__,), name)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, ModuleType):
            if value.__name__ in _RANDOM:
                raise Doubt(f"your code uses {name}, which draws from Python's or NumPy's generator")
            if not (_is_library(value.__name__) or callers.is_framework(value.__name__)):
                self._own(value, vars(value))
        elif issubclass(kind, np.ndarray):
            if value.nbytes > _LARGEST_ARRAY or value.dtype.hasobject:
                raise Doubt(f"your code uses the array {name}, which is too large to watch")
            self.arrays.append(value)
        else:
            self._visit_object(value, name)

    def _visit_layer(self, layer: Layer) -> None:
        if layers.is_compiled(layer):
            raise Doubt(f"to_static has compiled {type(layer).__name__}")
        if layers.keeps_statistics(layer):
            raise Doubt(f"{type(layer).__name__} keeps statistics of the batches")
        self.layers.append(layer)
        self._add((type(layer), *layers.hooks_of(layer), *layer._sub_layers.values()), type(layer).__name__)
        self._own(layer, layers.own_attributes(layer))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base is not kind:
                self._add((base,), kind.__name__)
            elif not _is_library(_home(base)):
                self._own(base, vars(base))
        if not (_is_library(_home(kind)) or callers.is_framework(_home(kind))):
            members = vars(kind)
            for name in ("forward", "backward") if issubclass(kind, PyLayer) else ():
                if type(function := getattr(members.get(name), "__func__", None)) is FunctionType:
                    self._seen[id(function)], self.has_own_backward = function, True
                    self._visit_function(function, is_of_py_layer=True)
            special = [name for name in members if name.startswith("__") and callable(members[name])]
            is_built = kind.__name__ in self._named and not issubclass(kind, Layer | type(self._trainer).__mro__[-2])
            self._add((members[name] for name in special if is_built or name not in _NOT_RUN), kind.__name__)

    def _visit_function(self, function: FunctionType, *, is_of_py_layer: bool) -> None:
        code, namespace = function.__code__, function.__globals__
        module, cells = namespace.get("__name__", ""), [cell for cell in function.__closure__ or () if _is_full(cell)]
        if _is_library(module) or callers.is_framework(module):
            self._add((cell.cell_contents for cell in cells if type(cell.cell_contents) is FunctionType), code.co_name)
            if callers.is_framework(module):
                self._visit_stock_function(function, module)
            return
        found = reading.read(code, is_of_py_layer=is_of_py_layer)
        if found.hazard:
            raise Doubt(f"{reading.title(code)} {found.hazard}")
        self._named |= found.names
        self._called |= found.names
        self.sets_items |= reading.sets_items(code)
        self.cells += cells
        self._add((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()), code.co_name)
        self._waiting += [(cell.cell_contents, f"a variable of {code.co_name}") for cell in cells]
        self._waiting += [(sys.modules[name], name) for name in found.names if name in sys.modules]
        for name in found.names.intersection(namespace):
            if hazard := _hazard_of_alias(namespace[name]):
                raise Doubt(f"{reading.title(code)} {hazard}")
            self.bindings.append((namespace, name, None))
            self._waiting.append((namespace[name], name))

    def _visit_stock_function(self, function: FunctionType, module: str) -> None:
        """The user may have replaced a helper of its module."""
        code = function.__code__
        if "random" in code.co_names and not _is_library(module, "paddle") and ".transformers." in module:
            raise Doubt(f"{reading.title(code)} draws from Python's or NumPy's generator")
        self._called.update(code.co_names)
        self._stock_code.append(code)
        for helper in map(function.__globals__.get, code.co_names):
            if type(helper) is FunctionType and not helper.__code__.co_filename.startswith((*_INSTALLED, "<frozen")):
                self._waiting.append((helper, helper.__name__))

    def _visit_object(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, (tuple, *_CONTAINERS)):
            self._items += len(value)
            if self._items > _MOST_ITEMS:
                raise Doubt(f"your code uses {name}, which is too large to watch")
            self.containers += [value] * (not issubclass(kind, tuple))
            self._add(dict.values(value) if issubclass(kind, dict) else value, name)
        elif _is_library(_home(kind), "trainer_plugins", "typing", "functools"):
            return self._add([getattr(value, "__wrapped__", None)], name)
        elif not hasattr(value, "__dict__") or any(map(_hides_state, kind.__mro__)):
            raise Doubt(f"your code uses {name}, a {kind.__name__}, whose state cannot be watched")
        self._add((kind,), name)
        if value is self._trainer:
            self._own(value, unpatched(vars(value)))
        elif hasattr(value, "__dict__") and (callers.is_framework(_home(kind)) or issubclass(kind, UserDict)):
            # Its methods, which are not read, may change any of its attributes. A tokenizer's only fill caches, as the
            # loader's thread calls them, and its vocabulary is too large to compare.
            if not any("Tokenizer" in base.__name__ for base in kind.__mro__):
                self.containers += [vars(value), *(one for one in vars(value).values() if type(one) in _CONTAINERS)]
            self._own(value, vars(value))
        elif hasattr(value, "__dict__"):
            self._own(value, vars(value))

    def _add(self, values: Iterable[object], name: str) -> None:
        self._waiting += [(value, name) for value in values]

    def _own(self, owner: object, attributes: Mapping[str, object]) -> None:
        # `model.train()` is not the trainer's method of that name.
        is_trainer = owner is self._trainer or (isinstance(owner, type) and isinstance(self._trainer, owner))
        self._owners.append((owner, attributes, attributes.keys() - _NOT_RUN - ({"train"} if is_trainer else set())))

    def _follow_names(self) -> None:
        for owner, attributes, left in self._owners:
            for name in left & self._called:
                value = attributes[name]
                is_code = callable(value) or type(value) in (property, staticmethod, classmethod)
                if is_code or name in self._named:
                    left.remove(name)
                    self._waiting.append((value, name))
                    if not (is_code or isinstance(owner, Layer)):
                        self.bindings.append((vars(owner), name, owner))

    def _watch_written_buffers(self) -> None:
        """Those that the user's code gets at without their names, or stock code writes to, as ERNIE's experts do."""
        found = [one for layer in self.layers for one in layers.named_buffers(layer) if id(one[1]) not in self._seen]
        names = {name for name, _ in found}
        if not (self.sets_items and self._named & _FINDS_BUFFERS):
            naming = [code for code in self._stock_code if not names.isdisjoint(code.co_names)]
            names &= {name for code in naming if reading.sets_items(code) for name in code.co_names}
        self.tensors += [buffer for name, buffer in found if name in names]
        self.sets_items |= bool(names)


def _is_library(module: str | None, *packages: str) -> bool:
    return (module or "").partition(".")[0] in (packages or _LIBRARIES)


def _hazard_of_alias(value: object) -> str | None:
    """A library's function is known by its name alone, and may have been imported under another."""
    if not (type(value) is FunctionType or type(value) is BuiltinFunctionType):
        return None
    is_unread = _is_library(value.__module__) or callers.is_framework(value.__module__ or "")
    return reading.hazard_of(value.__name__) if is_unread else None


def _hides_state(base: type) -> bool:
    """As an iterator, a file or a queue does."""
    is_known = base in _PLAIN_BASES or _home(base).startswith(("collections.abc", "trainer_plugins"))
    return _is_library(_home(base)) and not is_known


def _home(kind: type) -> str:
    """Its module. Some of the classes that Paddle's C++ defines name none."""
    return getattr(kind, "__module__", "paddle")


def _is_full(cell: CellType) -> bool:
    return cell != CellType()
