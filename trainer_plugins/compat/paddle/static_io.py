"""Lets `paddle.static.save` and `load` work on a program whose variables are not those of its files.

Both ask `program.list_vars()` what to handle, and then go through that list in order, reading `persistable` of each
entry. So the program's own `list_vars` can hide variables, add some, and end the list with an entry that acts.
"""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import wraps
from types import SimpleNamespace
from typing import Any, Protocol

import paddle
from paddle.static import pir_io

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle.pir import Program, Value
from trainer_plugins.foundation.patches import Patches


class Hooks(Protocol):
    def is_hidden(self, value: Value) -> bool: ...

    def before_save(self) -> list[Value]:
        """Returns variables to save that the program lacks."""

    def after_save(self) -> None: ...

    def after_load(self) -> None: ...


class _Last:
    """Calls `action` when its turn comes: among the parameters, or among the optimizer's variables, which follow."""

    def __init__(self, action: Callable[[], None], among_parameters: bool) -> None:
        self._action, self.is_parameter, self._listed = action, among_parameters, among_parameters

    def get_defining_op(self) -> Any:
        return SimpleNamespace(name=lambda: "pd_op.data")

    @property
    def persistable(self) -> bool:
        if not self._listed:  # the optimizer's variables are first asked while the list is sorted
            self._listed = True
            return True
        self._action()
        return False


def attached(program: Program) -> Any:
    """The hooks that `attach` was given for the program, or None."""
    return getattr(program, "_trainer_plugins", None)


def attach(program: Program, hooks: Hooks) -> None:
    program._trainer_plugins = hooks
    list_all, set_state_dict = program.list_vars, program.set_state_dict

    def list_vars() -> list[Any]:
        values = [value for value in list_all() if not hooks.is_hidden(value)]
        caller = _calling_function()
        if caller == names.STATIC_SAVE:
            return [*values, *hooks.before_save(), _Last(hooks.after_save, among_parameters=False)]
        return [*values, _Last(hooks.after_load, among_parameters=True)] if caller == names.STATIC_LOAD else values

    def set_and_refresh(*args: Any, **kwargs: Any) -> None:
        set_state_dict(*args, **kwargs)
        hooks.after_load()

    program.list_vars, program.set_state_dict = list_vars, set_and_refresh


def around_loads(writing: Callable[[Iterable[str]], AbstractContextManager[None]], patches: Patches) -> None:
    """Until `patches` are undone, any program's loaders write variables inside `writing(their names)`."""
    set_state_dict = paddle.pir.Program.set_state_dict

    def set_var(original: Callable[..., None], name: str, values: object) -> None:  # for `paddle.static.load`
        with writing([name]):
            original(name, values)

    def set_program_state(original: Callable[..., None], program: Program, state_dict: dict[str, Any]) -> None:
        with writing(state_dict):
            original(program, state_dict)

    @wraps(set_state_dict)
    def set_in_scope(program: Program, state_dict: dict[str, Any], scope: Any) -> None:
        with paddle.static.scope_guard(scope), writing(state_dict):
            set_state_dict(program, state_dict, scope)

    patches.wrap(pir_io, names.STATIC_WRITER, set_var)
    patches.wrap(paddle.static, "set_program_state", set_program_state)
    paddle.pir.Program.set_state_dict = set_in_scope
    patches.also(lambda: setattr(paddle.pir.Program, "set_state_dict", set_state_dict))


def _calling_function() -> str | None:
    """The function that asked `get_pir_parameters`, if that is who calls `list_vars`."""
    frame: Any = inspect.currentframe()
    caller = frame.f_back.f_back
    return caller.f_back.f_code.co_name if caller.f_code.co_name == names.STATIC_LISTER else None
