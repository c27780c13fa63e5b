"""A model may be saved over the very files from which its weights are still read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat import names
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.groups import housing
from trainer_plugins.groups.registry import Groups


def is_pretrained(layer: Layer) -> bool:
    """Whether it is one of a trainer's own models, and not a wrapper such as LoRA's."""
    return hasattr(type(layer), names.FILE_FINDER)


def before_save_pretrained(layer: Layer, groups: Groups, patches: Patches) -> None:
    def save(original: Callable[..., Any], save_dir: str | Path, *args: Any, **kwargs: Any) -> Any:
        housing.leave_files(groups.host_copies(), [Path(save_dir)])
        return original(save_dir, *args, **kwargs)

    if is_pretrained(layer):
        patches.wrap(layer, "save_pretrained", save)
