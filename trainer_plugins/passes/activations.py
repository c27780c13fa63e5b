"""Sends what a model's forward pass saves for its backward pass to the host."""

import sys
import weakref
from contextlib import suppress

import paddle
from paddle.nn import Layer

from trainer_plugins.compat import callers, layer_hooks, layers, references, saved_tensors, tensors, versions
from trainer_plugins.compat.callers import Caller
from trainer_plugins.compat.hook_errors import remembering
from trainer_plugins.compat.saved_tensors import Arguments, PackedShape, PackedWeight
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.arena import Arena
from trainer_plugins.memory.link import Link
from trainer_plugins.passes.stash import Saved, Stash
from trainer_plugins.patches import Patches

_SMALLEST_BYTES = 4096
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
    """Its hooks are on from the outermost layer's call to its return, except inside non-reentrant `recompute`."""

    def __init__(self, model: Layer, link: Link, patches: Patches) -> None:
        self._link, self._arena = link, Arena()
        self.stash = Stash(link, self._arena)
        self.is_wanted, self._has_hooks, self._sent_bytes = True, False, 0
        self._call: Caller | None = None
        self._recompute: Caller | None = None
        self._kept: list[tuple[Arguments, int]] = []  # tensors that `recompute` keeps, and that are on the device
        self._emptied: dict[int, tuple[Arguments, dict[int, Saved]]] = {}  # those that are not, by the tuple's `id`
        self._filled: tuple[Arguments, dict[int, Saved]] | None = None  # those of the latest recomputation
        for layer in layers.eager_layers(model):
            layer_hooks.before_forward(layer, self._before_layer, patches)
            layer_hooks.after_forward(layer, self._after_layer, patches)
        saved_tensors.watch_recompute(self._recompute_begins, self._recompute_repeats, patches)
        patches.also(self._stop)

    def take_sent_bytes(self) -> int:
        """Since the last call."""
        sent, self._sent_bytes = self._sent_bytes + self.stash.sent_bytes, -self.stash.sent_bytes
        return sent

    def _before_layer(self, layer: Layer, _: object) -> None:
        if self._call is None or not self._call.is_running():
            self._end_call()
            if not (self.is_wanted and paddle.is_grad_enabled()) or callers.backward_pass():
                return
            self._begin_call(Caller(layer, sys._getframe(1)))
        if self._recompute and not self._recompute.is_running():
            self._recompute = None
        if not self._recompute and not self._has_hooks:
            saved_tensors.set_hooks(self._pack, _unpack)
            self._has_hooks = True
        self._send_unused()

    def _after_layer(self, layer: Layer, *_: object) -> None:
        if self._call and self._call.frame is sys._getframe(1):
            self._end_call()

    def _begin_call(self, call: Caller) -> None:
        self.stash.close()
        self._sent_bytes += self.stash.sent_bytes
        self._call, self.stash = call, Stash(self._link, self._arena)
        self._forget_dead_graphs()

    def _forget_dead_graphs(self) -> None:
        self._filled = None
        for identity in reversed(list(self._emptied)):
            if sys.getrefcount(self._emptied[identity][0]) <= 2:
                del self._emptied[identity]

    def _end_call(self) -> None:
        self._clear_hooks()
        self._call = self._recompute = None
        self._kept.clear()
        self.stash.end_forward()

    def _stop(self) -> None:
        self._end_call()
        self.stash.close()
        self._forget_dead_graphs()
        while self._emptied:
            with suppress(MemoryError):  # the pass has failed, and its graph will not run
                _fill(*self._emptied.popitem()[1])

    def _clear_hooks(self) -> None:
        if self._has_hooks:
            saved_tensors.clear_hooks()
            self._has_hooks = False

    def _pack(self, value: object) -> object:
        """A `PyLayer` hands over all that it saves at once, and asks for it item by item."""
        if isinstance(value, tuple | list):
            return type(value)(map(self._pack, value))
        if isinstance(value, Tensor) and saved_tensors.is_shape_only(value):
            return PackedShape(value)
        if isinstance(value, Tensor) and value.persistable and value.is_leaf:
            return PackedWeight(value)
        if not _is_worth_sending(value) or self._call is None:
            return _without_history(value)
        self.stash.send_unused()
        return self.stash.save(value)

    def _send_unused(self) -> None:
        for entry in list(self._kept) if not self._recompute else ():
            arguments, index = entry
            if _is_alone(arguments, index):
                self._kept = [other for other in self._kept if other is not entry]
                self._emptied.setdefault(id(arguments), (arguments, {}))[1][index] = self.stash.save(arguments[index])
                saved_tensors.empty(arguments[index])
        self.stash.send_unused()

    def _recompute_begins(self, call: Caller, arguments: Arguments) -> None:
        self._clear_hooks()
        if self._call and self._call.is_running() and not (self._recompute and self._recompute.is_running()):
            self._recompute = None
            self._send_unused()
            self._recompute = call
            known = {id(kept[index]) for kept, index in self._kept}
            fresh = [index for index, value in enumerate(arguments) if id(value) not in known]
            self._kept += [(arguments, index) for index in fresh if _is_worth_sending(arguments[index])]

    def _recompute_repeats(self, arguments: Arguments) -> None:
        if self._filled and self._filled[0] is not arguments:  # its graph would keep them until the pass has ended
            earlier, saves = self._filled
            for index in saves:
                if _is_alone(earlier, index):
                    saved_tensors.empty(earlier[index])
            self._emptied[id(earlier)], self._filled = self._filled, None
        if id(arguments) in self._emptied:
            self._filled = self._emptied.pop(id(arguments))
            _fill(*self._filled)


def _fill(arguments: Arguments, saves: dict[int, Saved]) -> None:
    for index, saved in saves.items():
        if not tensors.has_memory(arguments[index]):
            tensors.share(arguments[index], saved.stash.read(saved))


def _is_alone(arguments: Arguments, index: int) -> bool:
    """Whether nothing but the tuple refers to that tensor."""
    return sys.getrefcount(arguments[index]) <= 2 and references.owners_of_tensor(arguments[index]) == 1


def _is_worth_sending(value: object) -> bool:
    if not isinstance(value, Tensor) or value.persistable or not value.is_dense() or not tensors.has_memory(value):
        return False
    return tensors.size(value) >= _SMALLEST_BYTES and not tensors.on_host(value)


def _without_history(value: object) -> object:
    """Paddle never drops what a hook has packed, so a node that saved its own output would keep the graph for good."""
    if not isinstance(value, Tensor) or value.is_leaf:
        return value
    twin = value.detach()
    twin.stop_gradient = value.stop_gradient
    return twin


@remembering
def _unpack(packed: object) -> object:
    if isinstance(packed, PackedShape | PackedWeight):
        return packed.read()
    return packed.stash.read(packed) if isinstance(packed, Saved) else packed
