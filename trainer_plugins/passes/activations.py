"""Sends what a model's forward pass saves for its backward pass to the host.

The outermost layer that runs puts our hooks in place, whether it was called or its `forward` was. They hand each saved
tensor to that pass's `Stash`. Where other code has hooks of its own, those see each tensor first and last, and we keep
whatever tensors they make of it: see Note [One pair of hooks].
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle.nn import Layer

from trainer_plugins.compat import (
    backward,
    hook_errors,
    layer_hooks,
    layers,
    saved_hooks,
    saved_tensors,
    tensors,
    turns,
    versions,
)
from trainer_plugins.compat.saved_hooks import Hooks
from trainer_plugins.compat.saved_tensors import Packed, PackedShape, PackedTensor, PackedWeight
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.arena import Arena
from trainer_plugins.memory.link import Link
from trainer_plugins.passes.recomputed_inputs import RecomputedInputs
from trainer_plugins.passes.stash import Stash, is_worth_sending
from trainer_plugins.patches import Patches

_models: "weakref.WeakSet[Layer]" = weakref.WeakSet()


def offload_activations(model: Layer, link: Link, patches: Patches) -> "Activations | None":
    """Until `patches` are undone. It does nothing on the CPU, nor a second time."""
    if not link.remote or model in _models:
        return None
    versions.require_paddle_3("--offload_activations")
    if layers.is_compiled(model):
        raise ValueError("--offload_activations cannot see into a program of to_static. Remove one of the two.")
    _models.add(model)
    patches.also(lambda: _models.discard(model))
    return Activations(model, link, patches)


class Activations:
    def __init__(self, model: Layer, link: Link, patches: Patches) -> None:
        self._link, self._arena = link, Arena()
        self.stash = Stash(link, self._arena)  # of the latest forward pass
        self.is_wanted, self._sent_bytes = True, 0
        self._running: _Forward | None = None
        backward.watch()
        for layer in layers.eager_layers(model):
            patches.wrap(layer, "forward", self._forward)
            layer_hooks.keep_copies_plain(layer, patches)
        patches.also(lambda: self.stash.close())

    def take_sent_bytes(self) -> int:
        """Since the last call."""
        sent, self._sent_bytes = self._sent_bytes + self.stash.sent_bytes, -self.stash.sent_bytes
        return sent

    def _forward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (running := self._running) and running.thread == threading.get_ident():
            running.send_unused()
        elif self.is_wanted and paddle.is_grad_enabled() and not backward.current():
            return turns.taking(hook_errors.delivering, self._outermost, partial(original, *args, **kwargs))
        return original(*args, **kwargs)

    def _outermost(self, forward: Callable[[], Any]) -> Any:
        self.stash.close()
        self._sent_bytes += self.stash.sent_bytes
        self.stash = Stash(self._link, self._arena)
        running = _Forward(self.stash)
        try:
            self._running = running
            return saved_hooks.around(running.hooks, forward)
        finally:
            self._running = None
            running.end()


class _Forward:
    """One forward pass. Paddle keeps its hooks with the graph."""

    def __init__(self, stash: Stash) -> None:
        self.thread = threading.get_ident()  # Paddle also calls the hooks for the operators of other threads
        self._stash, self._inputs = stash, RecomputedInputs(stash)
        self._is_in_recompute = False

    def hooks(self, theirs: Hooks | None) -> Hooks:
        arguments = theirs and theirs.recomputed_arguments()
        self._is_in_recompute = False
        if theirs is None:
            return Hooks(hook_errors.noting(self._pack), hook_errors.noting(_unpacked))
        before_unpacking = None
        if arguments is not None:
            self.send_unused()
            self._is_in_recompute = True
            before_unpacking = partial(self._inputs.fill, self._inputs.add(arguments))

        def unpack(packed: object) -> object:
            if before_unpacking:
                before_unpacking()
            return theirs.unpack(_unpacked(packed))

        return Hooks(hook_errors.noting(partial(self._pack_after, theirs.pack)), hook_errors.noting(unpack))

    def send_unused(self) -> None:
        if not self._is_in_recompute:
            self._inputs.send_unused()
        self._stash.send_unused()

    def end(self) -> None:
        self._inputs.end_forward()
        self._stash.end_forward()

    def _pack(self, value: object, is_checked: bool = True) -> object:
        """A `PyLayer` hands over all that it saves at once, and asks for it item by item.

        Paddle checks an operator's saved tensors for changes in place, but not a `PyLayer`'s, and none under hooks.
        """
        if type(value) is tuple or type(value) is list:
            return type(value)(self._pack(item, is_checked=False) for item in value)
        if not isinstance(value, Tensor):
            return value
        if saved_tensors.is_shape_only(value):
            return PackedShape(value)
        if value.persistable and value.is_leaf:
            return PackedWeight(value, is_checked=is_checked)
        if not is_worth_sending(value) or self.thread != threading.get_ident():
            return PackedTensor(value, is_checked=is_checked)
        self._stash.send_unused()
        return self._stash.save(value, is_checked=is_checked)

    def _pack_after(self, their_pack: Callable[[object], object], value: object) -> object:
        packed = their_pack(value)
        # An alias of a weight, as `refined_recompute` makes, would keep a streamed one on the device.
        if isinstance(value, Tensor) and value.persistable and isinstance(packed, Tensor):
            packed = value if tensors.are_alike(value, packed) else packed
        return self._pack(packed, is_checked=False)


def _unpacked(packed: object) -> object:
    if type(packed) is tuple or type(packed) is list:
        return type(packed)(map(_unpacked, packed))
    return packed.read() if isinstance(packed, Packed) else packed
