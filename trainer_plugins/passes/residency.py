"""Fetches each layer's weights for its forward and its backward pass, and drops them after."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import paddle
from paddle.nn import Layer

from trainer_plugins.compat import layers, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.passes.layer_events import BackwardListener, PassListener, listen
from trainer_plugins.patches import Patches
from trainer_plugins.weights.fetched_weights import FetchedWeights

_READERS = ("numpy", "cpu", "clone", "detach", "astype")  # how code outside the model looks at a listed parameter


class Key(NamedTuple):
    lane: int
    block: int


class Peers(Protocol):
    """Whoever a source needs, and who may need this process in turn."""

    def end_pass(self) -> None: ...

    def end_passes(self) -> None: ...


class Residency(PassListener):
    """A block stays whole while a running layer uses it, and from its layer's output gradient to its own.

    A layer uses its own parameters, and any that it reads as an attribute of another layer. One that is read with no
    layer running, say by the loss, stays whole until the step.
    """

    def __init__(self, model: Layer, lanes: Sequence[FetchedWeights], peers: Peers) -> None:
        self._lanes, self._peers = lanes, peers
        self._keys = {
            id(weights.params[place.param]): Key(lane, place.block)
            for lane, weights in enumerate(lanes)
            for place in weights.layout.places
        }
        self._own = {layer: set(self._blocks(layers.used_by(layer))) for layer in layers.eager_layers(model)}
        self._running: list[set[Key]] = []
        self._until_gradient: Counter[Key] = Counter()
        self._until_step: set[Key] = set()
        self._on_host = False
        self._patches = Patches()
        listen(model, self, self._patches)
        for layer, own in self._own.items():
            if own and not layers.is_compiled(layer):
                self._patches.also(layers.watch_reads(layer, self._read))
        for param in (param for weights in lanes for param in weights.params):
            for name in _READERS:
                self._patches.wrap(param, name, partial(self._read_through, param))
        self._patches.wrap(model, "state_dict", self._state_dict)
        if hasattr(model, "generate"):
            self._patches.wrap(model, "generate", self._generate)

    def before_layer(self, layer: Layer) -> None:
        self._running.append(set())
        self._use(self._own[layer])

    def after_layer(self, layer: Layer, outputs: list[Tensor]) -> BackwardListener | None:
        used = self._running.pop()
        self._use(self._blocks(outputs))  # the layer has returned a parameter itself
        if not outputs and paddle.is_grad_enabled():  # they are in an object that we cannot look into
            self._until_step.update(used)
        self._drop_unused(used)
        frozen = [key for key in used if self._lanes[key.lane].params[0].stop_gradient]
        return _Backward(self, used, frozen) if used else None

    def end_pass(self) -> None:
        self._peers.end_pass()

    def hold_for_gradients(self, keys: Iterable[Key]) -> None:
        if self._keys:
            self._until_gradient.update(keys)
            self._fetch(keys)

    def let_go(self, keys: Iterable[Key]) -> None:
        self._until_gradient.subtract(keys)
        self._drop_unused(keys)

    def gradients_done(self, param: Tensor) -> None:
        """Every parameter in the block of `param` has its gradient."""
        key = self._keys[id(param)]
        self._until_gradient.pop(key, None)
        self._drop_unused([key])

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Inside, the weights are whole in host memory, and reading one needs no other rank."""
        for weights in self._lanes:
            weights.show_on_host()
        before, self._on_host = self._on_host, True
        try:
            yield
        finally:
            self._on_host = before

    def end_step(self) -> None:
        self._running.clear()
        self._until_gradient.clear()
        self._until_step.clear()
        for weights in self._lanes:
            weights.check()

    def release(self) -> None:
        self._patches.undo()
        self._keys.clear()

    def _blocks(self, values: Iterable[Tensor]) -> list[Key]:
        return [self._keys[id(value)] for value in values if id(value) in self._keys]

    def _use(self, keys: Iterable[Key]) -> None:
        (self._running[-1] if self._running else self._until_step).update(keys)
        self._fetch(keys)

    def _fetch(self, keys: Iterable[Key]) -> None:
        for key in sorted(keys):
            self._lanes[key.lane].start(key.block)
        for key in keys:
            self._lanes[key.lane].wait(key.block)

    def _read(self, param: Tensor) -> None:
        if not self._on_host:
            self._use(self._blocks([param]))

    def _read_through(self, param: Tensor, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not tensors.has_memory(param):
            self._read(param)
        return original(*args, **kwargs)

    def _state_dict(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.on_host():
            return original(*args, **kwargs)

    def _generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._peers.end_passes()
        return result

    def _drop_unused(self, keys: Iterable[Key]) -> None:
        for key in keys:
            in_use = self._until_gradient[key] > 0 or key in self._until_step
            if not in_use and not any(key in frame for frame in self._running):
                self._lanes[key.lane].drop(key.block)


class _Backward(BackwardListener):
    """Frozen weights get no gradient: they are done with when the layer's inputs have theirs."""

    def __init__(self, residency: Residency, used: set[Key], frozen: list[Key]) -> None:
        self._residency, self._used, self._frozen = residency, used, frozen
        self.wants_end = bool(frozen)

    def begin(self) -> None:
        self._residency.hold_for_gradients(self._used)

    def end(self) -> None:
        self._residency.let_go(self._frozen)
