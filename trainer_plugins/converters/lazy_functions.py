"""Lets the few functions to which stock code passes its logits take lazy ones. See Note [Lazy logits]."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import paddle

from trainer_plugins.compat.trainers import losses
from trainer_plugins.converters.lazy_logits import LazyLogits
from trainer_plugins.foundation.patches import Patches, SharedPatches


@contextmanager
def swapped(names: Iterable[str]) -> Iterator[None]:
    """Those of the losses, and these functions of `paddle`, for each of which `LazyLogits` has a method."""
    with ExitStack() as stack:
        for shared in (_for_losses, *map(_for_function, names)):
            stack.enter_context(shared.held())
        yield


@cache
def _for_function(name: str) -> SharedPatches:
    return SharedPatches(lambda patches: patches.wrap(paddle, name, partial(_as_method, name)))


def _as_method(name: str, original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return getattr(args[0], name)(*args[1:], **options) if _has_lazy(args[:1]) else original(*args, **options)


def _swap_for_losses(patches: Patches) -> None:
    patches.wrap(paddle.nn.functional, "cross_entropy", _cross_entropy)
    losses.wrap_savers(patches, recompute=_recompute, subbatch=_subbatch)


def _cross_entropy(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if _has_lazy(args[:1]):
        return args[0].cross_entropy(original, *args[1:], **options)
    return original(*args, **options)


def _recompute(original: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """It would find no input that needs a gradient. A loss in pieces keeps no logits anyway."""
    return function(*args, **options) if _has_lazy(args) else original(function, *args, **options)


def _subbatch(original: Callable[..., Any], function: Callable[..., Any], /, *how: Any, **named: Any) -> Any:
    """Each of its slices would hold a gradient of the whole weight."""
    in_slices = original(function, *how, **named)
    return lambda *args, **options: (function if _has_lazy(args) else in_slices)(*args, **options)


def _has_lazy(values: Iterable[object]) -> bool:
    return any(isinstance(value, LazyLogits) for value in values)


_for_losses = SharedPatches(_swap_for_losses)
