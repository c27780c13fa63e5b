"""Lets `paddle.static.save` and `load` work on a program whose variables are not those of its files.

Both ask `program.list_vars()` what to handle, and then go through that list in order, reading `persistable` of each
entry. So the program's own `list_vars` can hide variables, add some, and end the list with an entry that acts.
"""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

from trainer_plugins.compat.paddle.pir import Program, Value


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
        if caller == "save_pir":
            return [*values, *hooks.before_save(), _Last(hooks.after_save, among_parameters=False)]
        return [*values, _Last(hooks.after_load, among_parameters=True)] if caller == "load_pir" else values

    def set_and_refresh(*args: Any, **kwargs: Any) -> None:
        set_state_dict(*args, **kwargs)
        hooks.after_load()

    program.list_vars, program.set_state_dict = list_vars, set_and_refresh


def _calling_function() -> str | None:
    """The function that asked `get_pir_parameters`, if that is who calls `list_vars`."""
    frame: Any = inspect.currentframe()
    caller = frame.f_back.f_back
    return caller.f_back.f_code.co_name if caller.f_code.co_name == "get_pir_parameters" else None
