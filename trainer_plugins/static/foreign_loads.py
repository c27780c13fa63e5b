"""Renews the half copies when weights are loaded through a program that knows nothing of them.

A scope is shared by name. So a clone, or a program built for evaluation, can load `w` into the scope in which a
rewritten program keeps `w.half`, and the next step would compute with the old weights. Neither that program nor the
scope is ours to patch: the first is unknown, and the second takes no attributes. Paddle's loaders themselves are
therefore wrapped, for as long as any program with half copies lives. After each has written a variable, the copy is
cast again if that scope has one. Any other scope is left as the stock loader leaves it.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import paddle

from trainer_plugins.compat.paddle import pir, static_io, tensors
from trainer_plugins.foundation.patches import Patches

_patches = Patches()
_watchers = 0


def half_name(param_name: str) -> str:
    return f"{param_name}.half"


def watch_while_alive(owner: object) -> None:
    global _watchers
    if not _watchers:
        static_io.around_loads(_renewing, _patches)
    _watchers += 1
    weakref.finalize(owner, _stop_watching)


def _stop_watching() -> None:
    global _watchers
    _watchers -= 1
    if not _watchers:
        _patches.undo()


@contextmanager
def _renewing(names: Iterable[str]) -> Iterator[None]:
    """Inside, these variables of the current scope are written."""
    with pir.eagerly():
        copied = [name for name in names if pir.scope_tensor(half_name(name)) is not None]
        on_host = {name for name in copied if (old := pir.scope_tensor(name)) is not None and tensors.on_host(old)}
    yield
    with pir.eagerly():
        for name in copied:
            weights, half = pir.scope_tensor(name), pir.scope_tensor(half_name(name))
            if weights is None or half is None:  # another rank owns it
                continue
            pir.set_scope_tensor(half_name(name), paddle.to_tensor(weights, place=half.place).astype(half.dtype))
            if name in on_host and not tensors.on_host(weights):
                pir.set_scope_tensor(name, weights.cpu())
