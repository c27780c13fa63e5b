"""Sends what a model's forward pass saves for its backward pass to the host.

The outermost layer that runs puts our hooks in place, whether it was called or its `forward` was. They hand each saved
tensor to that pass's `Stash`. Other code's hooks work beside them: see Note [One pair of hooks].
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import paddle
from paddle.nn import Layer

from trainer_plugins.compat import names, versions
from trainer_plugins.compat.paddle import layers
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import backward, hook_errors, layer_hooks, saved_hooks, turns
from trainer_plugins.hooks.saved_hooks import Hooks, Saver
from trainer_plugins.hooks.saved_tensors import Packed
from trainer_plugins.memory.arena import Arena
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.pressure import Cost, Giver, Pressure
from trainer_plugins.runtime.recomputed_inputs import RecomputedInputs
from trainer_plugins.runtime.stash import Stash, is_worth_sending

_of_model: "weakref.WeakKeyDictionary[Layer, Activations]" = weakref.WeakKeyDictionary()


def offload_activations(model: Layer, link: Link, patches: Patches) -> "Activations | None":
    """Until `patches` are undone. It does nothing on the CPU, nor a second time."""
    if not link.remote or model in _of_model:
        return None
    versions.require_paddle_3("--offload_activations")
    names.require(names.Feature.ACTIVATIONS)
    if layers.is_compiled(model):
        raise ValueError("--offload_activations cannot see into a program of to_static. Remove one of the two.")
    _of_model[model] = Activations(model, link, patches)
    patches.also(lambda: _of_model.pop(model))
    return _of_model[model]


def activations_of(model: Layer) -> "Activations | None":
    return _of_model.get(model)


class Activations(Giver):
    def __init__(self, model: Layer, link: Link, patches: Patches) -> None:
        self._link, self._arena = link, Arena(link.limit)
        self.stash = Stash(link, self._arena)  # of the latest forward pass
        self.is_wanted, self._sent_bytes = True, 0
        self._pressure: Pressure | None = None
        self._is_pressed = False  # whether they have had to give way in this step
        self._stashes: weakref.WeakKeyDictionary[Stash, None] = weakref.WeakKeyDictionary()
        self._running: _Forward | None = None
        backward.watch()
        for layer in layers.eager_layers(model):
            patches.wrap(layer, "forward", self._forward)
            layer_hooks.keep_copies_plain(layer, patches)
        patches.also(lambda: self.stash.close())

    def yield_to(self, pressure: Pressure) -> None:
        """A step begins. Even if they are not wanted on the host, they go there once their room is needed."""
        self._pressure, self._is_pressed = pressure, False
        pressure.add(self)

    def give_way(self, cost: Cost) -> Iterator[None]:
        """The rest of the step sends them as they come, so that the copies run beside the kernels."""
        for stash in list(self._stashes) if cost is Cost.ACTIVATIONS else ():
            for _ in stash.give_way():
                self._is_pressed = stash.sends = True
                yield

    def take_sent_bytes(self) -> int:
        """Since the last call."""
        sent, self._sent_bytes = self._sent_bytes + self.stash.sent_bytes, -self.stash.sent_bytes
        return sent

    def set_aside(self) -> Callable[[], None]:
        """See Note [Waves]."""
        own = {"stash": self.stash, "_running": self._running}
        self.stash, self._running = Stash(self._link, self._arena), None
        return partial(vars(self).update, own)

    def _forward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (running := self._running) and running.thread == threading.get_ident():
            running.send_unused()
        elif (self.is_wanted or self._pressure) and paddle.is_grad_enabled() and not backward.current():
            return turns.taking(hook_errors.delivering, self._outermost, partial(original, *args, **kwargs))
        return original(*args, **kwargs)

    def _outermost(self, forward: Callable[[], Any]) -> Any:
        self.stash.close()
        self._sent_bytes += self.stash.sent_bytes
        sends, can_give_way = self.is_wanted or self._is_pressed, self._pressure is not None
        self.stash = Stash(self._link, self._arena, sends=sends, can_give_way=can_give_way)
        if self._pressure:
            self._stashes[self.stash] = None
            self._pressure.expect_more()
        running = _Forward(self.stash)
        try:
            self._running = running
            return saved_hooks.around(running, forward)
        finally:
            self._running = None
            running.end()


class _Forward(Saver):
    """One forward pass. Paddle keeps it with the graph."""

    def __init__(self, stash: Stash) -> None:
        self.thread = threading.get_ident()
        self._stash, self._inputs = stash, RecomputedInputs(stash)

    def pack(self, tensor: Tensor, *, is_checked: bool) -> Packed | None:
        if not is_worth_sending(tensor):
            return None
        self._stash.send_unused()
        return self._stash.save(tensor, is_checked=is_checked)

    def adapt(self, theirs: Hooks) -> Hooks:
        if (arguments := theirs.recomputed_arguments()) is None:
            return theirs
        self.send_unused()
        inputs = self._inputs.add(arguments)

        def unpack(packed: object) -> object:
            self._inputs.fill(inputs)
            return theirs.unpack(packed)

        return Hooks(theirs.pack, unpack)

    def send_unused(self) -> None:
        if not saved_hooks.has_foreign():  # a running `recompute` is still using its inputs
            self._inputs.send_unused()
        self._stash.send_unused()

    def end(self) -> None:
        self._inputs.end_forward()
        self._stash.end_forward()
