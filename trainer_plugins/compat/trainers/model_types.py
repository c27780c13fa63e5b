"""Which model types a trainer has code for, found without importing it, which takes seconds."""

import re
from importlib.util import find_spec
from pathlib import Path

from trainer_plugins.compat import versions

_DECLARATION = re.compile(r'^    model_type(?:: str)? = "([\w-]+)"', re.MULTILINE)


def package_of(model_type: object) -> str | None:
    """Such as "paddleformers.transformers.phi3", from the newer of the installed trainers that has one."""
    for trainer in reversed(versions.installed_trainers()):
        origin = (spec := find_spec(trainer)) and spec.origin
        files = Path(origin).parent.glob("transformers/*/configuration.py") if origin else ()
        found = [
            path.parent.name for path in sorted(files) if model_type in _DECLARATION.findall(path.read_text("utf-8"))
        ]
        if found:
            return f"{trainer}.transformers.{model_type if model_type in found else found[0]}"
    return None
