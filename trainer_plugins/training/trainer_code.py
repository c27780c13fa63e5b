"""What a subclass of the trainer has changed, as far as it matters to a loss in pieces."""

import dis
import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from trainer_plugins.compat.paddle import callers
from trainer_plugins.compat.trainers import losses
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer


def foreign(trainer: AnyTrainer, known: Mapping[str, Sequence[str]]) -> str | None:
    """Names a method that is not that of one of the stock classes which are `known` for it."""
    for name, classes in known.items():
        for method in losses.versions_of(trainer, name):
            title = getattr(method, "__qualname__", name)
            if not (callers.is_framework(_home(method)) and title.partition(".")[0] in classes):
                return f"{title.rpartition('<locals>.')[2]} may read them"
    return None


def differentiates(trainer: AnyTrainer) -> str | None:
    """Gradients that were taken in pieces cannot be differentiated again. It follows helpers by their names."""
    waiting, seen = losses.versions_of(trainer, "training_step"), set()
    while waiting:
        function = waiting.pop()
        function = getattr(function, "__func__", function)
        if inspect.isfunction(function) and function not in seen:
            seen.add(function)
            waiting.append(getattr(function, "__wrapped__", None))
            if not (callers.is_framework(home := _home(function)) or home.startswith("trainer_plugins.")):
                names, calls_grad = _read(function.__code__)
                if calls_grad:
                    return "training_step uses paddle.grad or create_graph"
                for name in names:
                    waiting += [function.__globals__.get(name), inspect.getattr_static(trainer, name, None)]
    return None


def _home(function: Any) -> str:
    """Unlike `__module__`, `functools.wraps` does not copy it."""
    return getattr(function, "__globals__", {}).get("__name__", "")


@lru_cache(256)
def _read(code: CodeType) -> tuple[frozenset[str], bool]:
    """The names that it uses, and whether it may call `paddle.grad`. A tensor's `.grad` is something else."""
    nested = [_read(one) for one in code.co_consts if isinstance(one, CodeType)]
    words = [word for one in code.co_consts for word in (one if isinstance(one, tuple) else (one,))]
    calls_grad = "create_graph" in words or any(
        one.argval == "grad" and (one.opname == "LOAD_GLOBAL" or before.argval in ("paddle", "autograd"))
        for before, one in pairwise(dis.get_instructions(code))
    )
    names = frozenset(code.co_names).union(*(found for found, _ in nested))
    return names, calls_grad or any(found for _, found in nested)
