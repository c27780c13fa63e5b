"""Tensors whose values or gradient are kept elsewhere, and which call their keeper when code touches them.

Such a tensor gets a subclass of its own class. That sees every method and property, but not what C++ does with the
tensor as an operator's argument: `absence` makes sure that this raises.
"""

import inspect
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial
from typing import Any, Protocol, TypeVar

import numpy as np
from paddle import Tensor

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import callers, tensors
from trainer_plugins.foundation import mapped
from trainer_plugins.hooks import absence

T = TypeVar("T")


class Effect(Enum):
    READS = auto()
    SHARES = auto()  # hands out the memory in a form through which a write leaves no trace
    WRITES = auto()


class ValueKeeper(Protocol):
    stacked: Container[int] = ()  # the tensors that `item` is called for, by `id`

    def around(self, tensor: Tensor, effect: Effect, method: Callable[[], T]) -> T:
        """Calls `method` while the tensor is an ordinary one."""

    def item(self, tensor: Tensor, index: object) -> Tensor | None:
        """`tensor[index]`, if it can be had without the rest."""
        return None

    def read(self, tensor: Tensor, start: int, length: int) -> Tensor:
        """Elements of a tensor that is absent, in host memory."""
        return self.around(tensor, Effect.READS, lambda: tensors.view(tensor, start, length))

    def has_values_in_place(self, tensor: Tensor) -> bool:
        return not absence.is_absent(tensor)

    def hold(self, tensor: Tensor) -> Callable[[], None]:
        """Keeps it an ordinary tensor until the result is called."""
        return lambda: None


class GradientKeeper(Protocol):
    only_watches: bool = False  # whether the gradient is always in place, so that Paddle and the trainer just get it

    def show(self, param: Tensor, framework_caller: object | None) -> None:
        """Makes the parameter's own gradient the true one. `framework_caller` is the asker, if it is Paddle's."""

    def clear(self, param: Tensor, *, set_to_zero: bool) -> None: ...

    def before_assignment(self, param: Tensor) -> None:
        """Code sets `param.grad`. On Paddle 3 that passes through the parameter's own method, which shows nothing."""
        if not self.only_watches:
            self.show(param, None)

    def before_accumulation(self, param: Tensor) -> None:
        """The hook of `amp_master_grad` is about to add to `main_grad`."""

    def divide(self, param: Tensor, factor: float) -> None:
        """The stock trainer multiplies the gradient by `factor`, to average it over the micro-batches."""


@dataclass
class _Keepers:
    plain_class: type
    only_changes: bool = False  # whether the keeper of its values hears only of methods that may change them
    gradient: GradientKeeper | None = None

    def __deepcopy__(self, memo: object) -> None:
        """Paddle copies a parameter's attributes, and hands them to the constructor of a plain one."""


_PIECE_BYTES = 4 << 20
_KEEPERS, _VALUE_KEEPER = "_trainer_plugins_keepers", "_trainer_plugins_value_keeper"
_SHARING = {"data", "detach", "get_tensor", "data_ptr", "_share_buffer_to", "_share_underline_tensor_to"}
_SHARING |= {"_unsafe_share_buffer_to", "_new_shared_tensor", "_slice", "_local_value", "__dlpack__"}
_WRITING = {
    "set_value",
    "set_tensor",
    "__setitem__",
    "_setitem_dygraph",
    "_set_impl",
    "_inplace_assign",
    "_to",
    "initialize",
}
_GRADIENT_METHODS = ("_grad_ivar", "_grad_value", "_copy_gradient_from", "_set_grad_ivar", "gradient")
_WITHOUT_VALUES = {
    *_GRADIENT_METHODS,
    *("clear_grad", "clear_gradient", "_zero_grads", "_grad_name", "_set_grad_type", "_unset_fake_empty"),
    *("register_hook", "_register_grad_hook", "_remove_grad_hook", "_register_backward_hook", "_apply_backward_hook"),
    *("retain_grads", "requires_grad_", "_reset_grad_inplace_version", "_inplace_version", "_bump_inplace_version"),
    *("is_dense", "is_dist", "is_selected_rows", "is_sparse", "is_sparse_coo", "is_sparse_csr", "is_contiguous"),
    *(
        "is_floating_point",
        "is_complex",
        "is_integer",
        "element_size",
        "from_tensor",
        "value",
        "set_init_func",
        "_to_static_var",
    ),
    *("__class__", "__delattr__", "__dir__", "__getattribute__", "__getstate__", "__hash__", "__init__", "__new__"),
    *("__init_subclass__", "__init_by_shape__", "__init_by_tensor__", "__reduce__", "__reduce_ex__", "__setattr__"),
    *("__sizeof__", "__subclasshook__", "__len__", "dim", "ndimension", "numel", "_is_initialized"),
}


def keep_values(tensor: Tensor, keeper: ValueKeeper | None, *, only_changes: bool = False) -> None:
    """None ends it. A tensor that is never absent needs its keeper to hear of `only_changes`."""
    keepers = _keepers(tensor)
    keepers.only_changes = only_changes and keeper is not None
    _dress(tensor, keepers, keeper)


def keep_gradient(param: Tensor, keeper: GradientKeeper | None) -> None:
    keepers = _keepers(param)
    keepers.gradient = keeper
    _dress(param, keepers, keeper_of(param))


def before_accumulation(param: Tensor) -> None:
    """Tells the keeper of its gradient that more is about to be added, by a way that no hook sees."""
    vars(param)[_KEEPERS].gradient.before_accumulation(param)


def gradient_keeper_of(param: Tensor) -> GradientKeeper | None:
    return keepers.gradient if (keepers := vars(param).get(_KEEPERS)) else None


def keeper_of(tensor: Tensor) -> ValueKeeper | None:
    return getattr(type(tensor), _VALUE_KEEPER, None)


@contextmanager
def held(values: Iterable[Tensor]) -> Iterator[None]:
    """Inside, they are ordinary tensors."""
    with ExitStack() as stack:
        for tensor in values:
            if keeper := keeper_of(tensor):
                stack.callback(keeper.hold(tensor))
        yield


def read(tensor: Tensor, start: int, length: int) -> Tensor:
    """Elements of any contiguous tensor, wherever they are kept. They are not copied unless they have to be."""
    keeper = keeper_of(tensor)
    if keeper is not None and not keeper.has_values_in_place(tensor):
        return keeper.read(tensor, start, length)
    return tensors.view(tensor, start, length)


def pieces(tensor: Tensor) -> Iterator[np.ndarray]:
    """The tensor's bytes, a few megabytes at a time."""
    if not absence.is_absent(tensor) and not tensor.is_contiguous():
        tensor = tensors.contiguous(tensor)
    total, step = tensors.count(tensor), max(1, _PIECE_BYTES // tensor.element_size())
    for start in range(0, total, step):
        part = read(tensor, start, min(step, total - start))
        yield tensors.as_array(part if tensors.on_host(part) else part.cpu()).view(np.uint8)
        mapped.forget_pages()


def _keepers(tensor: Tensor) -> _Keepers:
    return vars(tensor).get(_KEEPERS) or vars(tensor).setdefault(_KEEPERS, _Keepers(type(tensor)))


def _dress(tensor: Tensor, keepers: _Keepers, values: ValueKeeper | None) -> None:
    kind = keepers.plain_class
    if values or keepers.gradient:
        gradient = keepers.gradient is not None
        kind = _subclass(kind, values=values is not None, only_changes=keepers.only_changes, gradient=gradient)
    else:
        del vars(tensor)[_KEEPERS]
    if not values:
        absence.forget(tensor)
    object.__setattr__(tensor, "__class__", _with_keeper(kind, values) if values else kind)


def _with_keeper(kind: type, keeper: ValueKeeper) -> type:
    """Python's collector sees a tensor's class but not its attributes: a keeper among those would never be freed."""
    classes = vars(keeper).setdefault("_tensor_classes", {})
    if kind not in classes:
        members = {"__slots__": (), "__module__": kind.__module__, _VALUE_KEEPER: keeper}
        classes[kind] = type(kind.__name__, (kind,), members)
    return classes[kind]


@cache
def _subclass(base: type, *, values: bool, only_changes: bool, gradient: bool) -> type:
    members: dict[str, object] = {"__slots__": (), "__hash__": base.__hash__, "__reduce_ex__": _as_paddle_saves_it}
    if values:
        members |= _value_members(base, only_changes=only_changes)
    if values and not only_changes:
        members |= absence.members(base)
    if values:
        members["shape"] = property(_shape)
    if gradient:
        members |= _gradient_members(base)
    return type(base.__name__, (base,), members | {"__module__": base.__module__})


def _shape(tensor: Tensor) -> list[int]:
    """Two callers ask for it just before they use the tensor where we cannot see.

    An initializer then writes to it. Another tensor's `set_value` reads it, as in `set_state_dict` of another model.
    """
    caller = sys._getframe(1)
    if caller.f_globals.get("__name__", "").startswith(names.INITIALIZERS):
        getattr(tensor, _VALUE_KEEPER).around(tensor, Effect.WRITES, lambda: None)
    elif caller.f_code.co_name == names.SET_VALUE and callers.in_framework(caller) and absence.is_absent(tensor):
        getattr(tensor, _VALUE_KEEPER).around(tensor, Effect.READS, lambda: None)
    return absence.shape(tensor)


def _as_paddle_saves_it(tensor: Tensor, protocol: int) -> tuple[type, tuple[tuple[str, np.ndarray]]]:
    """`paddle.save` knows tensors by their exact class."""
    return tuple, ((tensor.name, np.array(tensor.cpu())),)


def _effect(name: str) -> Effect:
    if name in _WRITING or (name.endswith("_") and not name.endswith("__")):
        return Effect.WRITES
    return Effect.SHARES if name in _SHARING else Effect.READS


def _value_members(base: type, *, only_changes: bool) -> dict[str, object]:
    members: dict[str, object] = {}
    for name in set(dir(base)) - _WITHOUT_VALUES:
        original, effect = inspect.getattr_static(base, name), _effect(name)
        if effect is Effect.READS and only_changes:
            continue
        if name in ("T", "mT", "data"):
            members[name] = property(_kept(original.__get__, effect), _kept(original.__set__, Effect.WRITES))
        elif callable(original) and not isinstance(original, staticmethod | type):
            members[name] = _kept(_in_order(base, name, original), effect, is_index=name == "__getitem__")
    return members


def _in_order(base: type, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """For `x + p`, Python prefers `p.__radd__` once a subclass has its own. Paddle's is meant for numbers."""
    forward = getattr(base, f"__{name[3:]}", None) if name.startswith("__r") else None
    if forward is None or name == "__repr__":
        return original
    return lambda tensor, other: forward(other, tensor) if isinstance(other, Tensor) else original(tensor, other)


def _kept(original: Callable[..., T], effect: Effect, *, is_index: bool = False) -> Callable[..., T]:
    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> T:
        def call() -> T:
            return original(tensor, *args, **kwargs)

        own = getattr(tensor, _VALUE_KEEPER)
        if is_index and id(tensor) in own.stacked and (item := own.item(tensor, *args)) is not None:
            return item
        for other in (*args, *kwargs.values()):
            if other is not tensor and isinstance(other, Tensor) and (keeper := keeper_of(other)):
                call = _nested(keeper, other, call)
        return own.around(tensor, effect, call)

    return method


def _nested(keeper: ValueKeeper, tensor: Tensor, call: Callable[[], T]) -> Callable[[], T]:
    return lambda: keeper.around(tensor, Effect.READS, call)


class _Division:
    """What the trainer's loop gets for a gradient. All that it does with one is this call."""

    def __init__(self, param: Tensor) -> None:
        self._param = param

    def scale_(self, factor: float) -> None:
        vars(self._param)[_KEEPERS].gradient.divide(self._param, factor)


def _gradient_members(base: type) -> dict[str, object]:
    def shown(original: Callable[..., T], *, main: bool = False) -> Callable[..., Any]:
        def method(param: Tensor, *args: Any) -> T | _Division | None:
            frame, keeper = sys._getframe(1), vars(param)[_KEEPERS].gradient
            if main != ("main_grad" in vars(param)):  # not where this parameter keeps its gradient
                return original(param, *args)
            if not callers.in_framework(frame):
                keeper.show(param, None)
            elif keeper.only_watches:
                pass
            elif callers.in_training_loop(frame):
                return _Division(param)
            elif frame.f_code.co_name == names.MASTER_GRADIENT_HOOK:
                keeper.before_accumulation(param)
            elif (asker := frame.f_locals.get("self", frame.f_code)) is not param:  # or its own method has asked
                keeper.show(param, asker)
            return original(param, *args)

        return method

    def clear_gradient(param: Tensor, set_to_zero: bool = True) -> None:
        if "main_grad" in vars(param):  # Paddle's leaves that one alone
            return Tensor.clear_gradient(param, set_to_zero)
        vars(param)[_KEEPERS].gradient.clear(param, set_to_zero=set_to_zero)

    members: dict[str, object] = {name: shown(getattr(base, name)) for name in _GRADIENT_METHODS if hasattr(base, name)}
    for name in ("grad", "grad_"):
        original = inspect.getattr_static(base, name)
        members[name] = property(shown(original.__get__), shown(_while_held(original.__set__)))
    members["main_grad"] = property(shown(_get_main_grad, main=True), shown(_set_main_grad, main=True))
    return members | {"clear_gradient": clear_gradient, "_zero_grads": lambda param: clear_gradient(param)}


def _while_held(assign: Callable[[Tensor, Tensor], None]) -> Callable[[Tensor, Tensor], None]:
    """Paddle copies a gradient to the place of its parameter's memory."""

    def method(param: Tensor, gradient: Tensor) -> None:
        if "main_grad" not in vars(param):
            vars(param)[_KEEPERS].gradient.before_assignment(param)
        keeper = keeper_of(param)
        call = partial(assign, param, gradient)
        return keeper.around(param, Effect.READS, call) if keeper else call()

    return method


def _get_main_grad(param: Tensor) -> Tensor | None:
    if "main_grad" not in vars(param):
        raise AttributeError("main_grad")
    return vars(param)["main_grad"]


def _set_main_grad(param: Tensor, gradient: Tensor | None) -> None:
    vars(param)["main_grad"] = gradient
