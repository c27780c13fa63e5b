"""Fetches each layer's weights for its forward and its backward pass, and drops them after."""

import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, Protocol, TypeVar

import paddle
from paddle.nn import Layer

from trainer_plugins.compat import layer_hooks, layers, references
from trainer_plugins.compat.interception import Effect, ValueKeeper
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.passes.layer_events import BackwardListener, PassListener, listen
from trainer_plugins.patches import Patches
from trainer_plugins.weights.fetched_weights import FetchedWeights

T = TypeVar("T")


class Key(NamedTuple):
    lane: int
    block: int


class Peers(Protocol):
    """Whoever a source needs, and who may need this process in turn."""

    def batch(self) -> AbstractContextManager[None]:
        """The fetches that start inside are asked for together."""

    def touching(self, what: str) -> AbstractContextManager[None]:
        """Inside, a fetch is for the user's code, of which the peers may know nothing."""

    def end_pass(self) -> None: ...


class Residency(PassListener, ValueKeeper):
    """A block stays whole while a running layer uses it, and from its layer's output gradient to its own.

    A layer uses its own parameters, and any that it touches. One that is touched with no layer running, by a callback
    or the loss, is lent: it stays until no variable, view or gradient graph refers to it.
    """

    def __init__(self, model: Layer, lanes: Sequence[FetchedWeights], peers: Peers) -> None:
        self._lanes, self._peers = lanes, peers
        self._keys: dict[int, Key] = {}  # by a parameter's `id`
        self._indices: dict[int, int] = {}
        for lane, weights in enumerate(lanes):
            for param, place in zip(weights.params, weights.layout.places, strict=True):
                self._keys[id(param)], self._indices[id(param)] = Key(lane, place.block), place.param
            weights.hand_over(self)
        self._own = {layer: set(self._blocks(layers.used_by(layer))) for layer in layers.eager_layers(model)}
        self._running: list[set[Key]] = []
        self._until_gradient: Counter[Key] = Counter()
        self._until_step: set[Key] = set()
        self._held: Counter[Key] = Counter()  # by `hold`, and by methods that are running
        self._lent: dict[Key, dict[int, int]] = {}  # with the references that each parameter had when handed out
        self._viewed: set[Key] = set()
        # `astype` and the like may return the parameter itself, in a call that hides how many others refer to it.
        self._returned: deque[Key] = deque(maxlen=4)
        self._next_sweep, self._saving = 0, False
        self._patches = Patches()
        listen(model, self, self._patches)
        for layer, own in self._own.items():
            if own and not layers.is_compiled(layer):
                layer_hooks.watch_attributes(layer, self._hand_out, self._patches)
            layer_hooks.watch_state_dict(layer, self._hand_out_entry, self._patches)

    def before_layer(self, layer: Layer) -> None:
        if not self._running:
            self._sweep()
        self._running.append(set())
        self._use(self._own[layer])

    def after_layer(self, layer: Layer, outputs: list[Tensor]) -> BackwardListener | None:
        used = self._running.pop()
        for tensor in outputs:  # the layer may have returned a parameter itself
            self._use(self._blocks([tensor]))
        if not outputs and paddle.is_grad_enabled():  # they are in an object that we cannot look into
            self._until_step.update(used)
        self._drop_unused(used)
        frozen = [key for key in used if self._lanes[key.lane].params[0].stop_gradient]
        return _Backward(self, used, frozen) if used else None

    def end_pass(self) -> None:
        self._peers.end_pass()

    def hold_for_gradients(self, keys: Collection[Key]) -> None:
        if self._keys:
            self._until_gradient.update(keys)
            self._drop_unused(list(self._viewed))
            self._fetch(keys)

    def let_go(self, keys: Collection[Key]) -> None:
        self._until_gradient.subtract(keys)
        self._drop_unused(keys)

    def gradients_done(self, param: Tensor) -> None:
        """Every parameter in the block of `param` has its gradient."""
        key = self._keys[id(param)]
        self._until_gradient.pop(key, None)
        self._drop_unused([key])

    def around(self, tensor: Tensor, effect: Effect, method: Callable[[], T]) -> T:
        key, index = self._keys[id(tensor)], self._indices[id(tensor)]
        weights, let_go = self._lanes[key.lane], self.hold(tensor)
        try:
            weights.expect(index, effect)
            result = method()
            if effect is Effect.WRITES:
                weights.take_home(index)
            elif not self._running and weights.is_viewed(key.block):
                weights.expect(index, Effect.SHARES)
            if result is tensor and effect is Effect.READS:
                self._returned.append(key)
            elif effect is Effect.SHARES and isinstance(result, Tensor):  # `detach` gives no view, but the same tensor
                weakref.finalize(result, self.hold(tensor))
            return result
        finally:
            let_go()

    def read(self, tensor: Tensor, start: int, length: int) -> Tensor:
        return self._lanes[self._keys[id(tensor)].lane].source.read(self._indices[id(tensor)], start, length)

    def hold(self, tensor: Tensor) -> Callable[[], None]:
        key = self._touch(id(tensor))
        self._held[key] += 1
        return lambda: self._held.subtract([key])

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Inside, a state dict's entries stay absent: a writer that holds them all needs no room for them."""
        before, self._saving = self._saving, True
        try:
            yield
        finally:
            self._saving = before

    def begin_step(self) -> None:
        """The passes are over. Blocks that other code still refers to stay, and `end_step` brings them up to date."""
        self._running.clear()
        self._until_gradient.clear()
        self._until_step.clear()
        self._returned.clear()
        self._sweep()
        for lane, weights in enumerate(self._lanes):
            self._drop_unused([Key(lane, block) for block in weights.present_blocks()])
            weights.keep_changes()

    def end_step(self) -> None:
        for weights in self._lanes:
            weights.refresh()
        self._peers.end_pass()

    def release(self) -> None:
        self._patches.undo()
        self._keys.clear()
        self._lent.clear()
        self._viewed.clear()

    def _blocks(self, values: Iterable[Tensor]) -> list[Key]:
        return [self._keys[id(value)] for value in values if id(value) in self._keys]

    def _use(self, keys: Collection[Key]) -> None:
        (self._running[-1] if self._running else self._until_step).update(keys)
        self._fetch(keys)

    def _fetch(self, keys: Collection[Key], touched: str | None = None) -> None:
        if missing := sorted(key for key in keys if not self._lanes[key.lane].has(key.block)):
            with self._peers.touching(touched) if touched else nullcontext(), self._peers.batch():
                for key in missing:
                    self._lanes[key.lane].start(key.block)
            for key in missing:
                self._lanes[key.lane].wait(key.block)

    def _touch(self, identity: int) -> Key:
        key = self._keys[identity]
        if self._running:
            self._use([key])
        else:
            weights = self._lanes[key.lane]
            if not weights.has(key.block) and len(self._lent) >= self._next_sweep:
                self._sweep()
            self._fetch([key], touched=weights.params[self._indices[identity]].name)
            self._lent.setdefault(key, {})
        return key

    def _hand_out(self, identity: int) -> None:
        """Other code is about to get the parameter itself, and may give it to any operator."""
        if identity in self._keys:
            key, index = self._touch(identity), self._indices[identity]
            if not self._running:
                now = self._references(key, index)
                self._lent[key][index] = min(now, self._lent[key].get(index, now))

    def _hand_out_entry(self, identity: int) -> None:
        if not self._saving:
            self._hand_out(identity)

    def _references(self, key: Key, index: int) -> int:
        return sys.getrefcount(self._lanes[key.lane].params[index])

    def _is_referred_to(self, key: Key) -> bool:
        if key in self._returned or any(
            self._references(key, index) > count for index, count in self._lent[key].items()
        ):
            return True
        weights = self._lanes[key.lane]
        params = (weights.params[index] for index in weights.layout.blocks[key.block].params)
        return any(references.owners_of_tensor(param) > 1 for param in params)

    def _sweep(self) -> None:
        """Ends the loans that are over. The more of them last, the less often this looks."""
        over = [key for key in self._lent if not self._held[key] and not self._is_referred_to(key)]
        for key in over:
            del self._lent[key]
        self._drop_unused([*over, *self._viewed])
        self._next_sweep = len(self._lent) * 9 // 8

    def _drop_unused(self, keys: Iterable[Key]) -> None:
        for key in keys:
            weights = self._lanes[key.lane]
            in_use = self._until_gradient[key] > 0 or self._held[key] or key in self._until_step or key in self._lent
            if in_use or any(key in frame for frame in self._running) or not weights.has(key.block):
                continue
            if weights.is_viewed(key.block):  # the view keeps its memory anyway, and may yet be written to
                self._viewed.add(key)
            else:
                self._viewed.discard(key)
                weights.drop(key.block)


class _Backward(BackwardListener):
    """Frozen weights get no gradient: they are done with when the layer's inputs have theirs."""

    def __init__(self, residency: Residency, used: set[Key], frozen: list[Key]) -> None:
        self._residency, self._used, self._frozen = residency, used, frozen
        self.wants_end = bool(frozen)

    def begin(self) -> None:
        self._residency.hold_for_gradients(self._used)

    def end(self) -> None:
        self._residency.let_go(self._frozen)
