"""Whether an installed module defines a function or a class, found from its compiled code without running it.

The code is what a frame will show. Looking an attribute up would find a decorator or another library's patch instead,
could not see a nested function, and would import modules that the program may never need.
"""

import sys
from collections.abc import Collection
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType


def defines(module: str, qualified_name: str, uses: Collection[str] = ()) -> bool:
    """
    Args:
        qualified_name: Such as "Trainer.__init__.save" for a nested function, or "" for the module itself.
        uses: Globals, attributes and closure variables that its own code has to name.
    """
    spec = _spec(module)
    found = [spec.loader.get_code(module)] if spec and spec.loader else []  # type: ignore[attr-defined]
    for name in filter(None, qualified_name.split(".")):
        inner = (constant for code in found for constant in code.co_consts if isinstance(constant, CodeType))
        found = [code for code in inner if code.co_name == name]
    return any(set(uses) <= {*code.co_names, *code.co_freevars} for code in found)


def _spec(module: str) -> ModuleSpec | None:
    if spec := getattr(sys.modules.get(module), "__spec__", None):
        return spec
    parent = module.rpartition(".")[0]
    if not parent:
        return PathFinder.find_spec(module)
    folders = getattr(sys.modules.get(parent), "__path__", None)
    folders = folders or getattr(_spec(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(module, folders) if folders else None
