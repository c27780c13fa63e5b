"""Acts on a module when the script imports it. Importing Paddle earlier would fix settings that the script may make."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from trainer_plugins.foundation.patches import Patches

Action = Callable[[ModuleType], None]


def after_import(actions: Mapping[str, Action], patches: Patches) -> None:
    """`actions` go by the modules' names."""
    finder = _Finder(actions)
    sys.meta_path.insert(0, finder)
    patches.also(lambda: sys.meta_path.remove(finder))
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])


class _Finder(MetaPathFinder):
    def __init__(self, actions: Mapping[str, Action]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None

        def execute(original: Action, module: ModuleType) -> None:
            original(module)
            self._actions[name](module)

        for other in sys.meta_path:
            if other is not self and (spec := other.find_spec(name, path, target)):
                Patches().wrap(spec.loader, "exec_module", execute)
                return spec
        return None
