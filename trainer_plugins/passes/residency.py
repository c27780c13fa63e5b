"""Keeps each layer's weights on the device for its forward and its backward pass, and drops them after."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import paddle
from paddle.nn import Layer

from trainer_plugins.compat import absence, backward, grads, interception, layer_hooks, layers, tensors
from trainer_plugins.compat.callers import Caller
from trainer_plugins.compat.interception import Effect, ValueKeeper
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.passes.fetcher import Fetcher
from trainer_plugins.passes.layer_events import BackwardListener, PassListener, listen
from trainer_plugins.passes.lending import Lending, savers
from trainer_plugins.patches import Patches
from trainer_plugins.weights.fetched import Fetched

T = TypeVar("T")


@dataclass
class _Running:
    call: Caller
    used: dict[Fetched, int] = field(default_factory=dict)  # with the graph nodes that had saved it before


class Residency(PassListener, ValueKeeper):
    """Weights stay while a running layer uses them, and from their layer's output gradient to their own.

    A layer uses its own parameters, and any that it touches. One that is touched with no layer running, by a callback
    or the loss, is lent.
    """

    def __init__(self) -> None:
        self.roots: list[Layer] = []
        self.everything: dict[Fetched, None] = {}
        self.fetcher, self._lending = Fetcher(self.everything), Lending()
        self._of_tensor: dict[int, Fetched] = {}  # by `id`
        self._of_twin: dict[int, Fetched] = {}
        self._own: dict[Layer, list[Fetched]] = {}
        self._layers_using: Counter[Fetched] = Counter()
        self._running: list[_Running] = []
        self._until_gradient: Counter[Fetched] = Counter()
        self._until_step: set[Fetched] = set()
        self._recomputed: set[Fetched] = set()  # their backward pass is about to come
        self._lingering: set[Fetched] = set()  # unused, but viewed
        self._hears_gradient: set[Fetched] = set()
        self._is_backward = self._has_begun_backward = self._saving = False
        self.looked_up: dict[Layer, Callable[[], Tensor]] = {}  # layers that do not need this weight of theirs whole
        self.patches = Patches()
        self._structure: list[int] = []
        self._holders: Counter[int] = Counter()  # of each parameter
        self._compiled: set[Layer] = set()

    def add(self, fetched: Fetched, *, hears_gradients: bool = False) -> None:
        """Its source has its values. With `hears_gradients`, the caller will call `gradients_done`."""
        for earlier in dict.fromkeys(self._fetched(fetched.params)):
            self._forget(earlier)
        self.everything[fetched] = None
        self._hears_gradient.update([fetched] * hears_gradients)
        for param in fetched.params:
            self._of_tensor[id(param)] = fetched
            interception.keep_values(param, self)
            absence.make_absent(param)
        self.fetcher.forget()

    def remove(self, fetched: Fetched) -> None:
        """The caller gives the tensors their values, and then calls `include`."""
        self._forget(fetched)
        for param in fetched.params:
            interception.keep_values(param, None)

    def absorb(self, other: "Residency") -> None:
        other.settle()
        roots, everything = list(other.roots), list(other.everything)
        other.release()
        for fetched in everything:
            if fetched.is_present:
                fetched.drop()
            self.add(fetched)
        self.include(*roots)

    def _forget(self, fetched: Fetched) -> None:
        self.fetcher.forget()
        del self.everything[fetched]
        self._lending.end(fetched)
        for found in (self._until_step, self._recomputed, self._lingering, self._hears_gradient):
            found.discard(fetched)
        for param in fetched.params:
            del self._of_tensor[id(param)]

    def find(self, tensor: Tensor) -> Fetched | None:
        return self._of_tensor.get(id(tensor))

    def include(self, *roots: Layer) -> None:
        """Listens to these models too, and looks anew at what each layer uses."""
        below = {layer for root in roots for layer in layers.eager_layers(root) if layer is not root}
        self.roots = [root for root in dict.fromkeys([*self.roots, *roots]) if root not in below]
        found = dict.fromkeys(layer for root in self.roots for layer in layers.eager_layers(root))
        if (compiled := set(filter(layers.is_compiled, found))) != self._compiled:  # `to_static` must not trace hooks
            self._compiled = compiled
            self._stop_listening()
        for layer in found:
            self.watch(layer)
        self._own = {
            layer: list(dict.fromkeys(self._fetched(layers.used_by(layer) if layer in found else ())))
            for layer in self._own
        }
        self._layers_using = Counter(fetched for own in self._own.values() for fetched in own)
        for layer, table in self.looked_up.items():
            self._own[layer] = [fetched for fetched in self._own[layer] if fetched is not self.find(table())]
        self._structure = layers.structure(self._own)
        self._count_holders()

    def watch(self, layer: Layer) -> None:
        if layer not in self._own:
            self._own[layer] = []
            listen(layer, self, self.patches)
            if not layers.is_compiled(layer):
                layer_hooks.watch_attributes(layer, self._hand_out, self.patches)
            layer_hooks.watch_state_dict(layer, self._hand_out_entry, self.patches)

    def before_layer(self, layer: Layer, call: Caller) -> None:
        if not self._is_in_layer():
            self._begin_call()
        self._drop_unused(list(self._lingering))
        self._running.append(_Running(call))
        self._use(self._own.get(layer, []))

    def after_layer(self, layer: Layer, outputs: list[Tensor]) -> BackwardListener | None:
        self._is_in_layer()
        used = self._running.pop().used
        self._use(self._fetched(outputs))  # the layer may have returned a parameter itself
        self._use([f for output in outputs if (f := self._of_twin.get(id(output))) and f in self.everything])
        if paddle.is_grad_enabled():
            self._recomputed.update(used if self._is_backward else ())
            self._until_step.update(() if outputs else used)  # they are in an object that we cannot look into
        self._drop_unused(used)
        if layer in self.roots and not self._is_backward:
            self.fetcher.end_pass()
            self.fetcher.peers.end_pass()
        if not used or not paddle.is_grad_enabled():
            return None
        # Frozen weights get no gradient, and a tied one gets its own much later.
        early = {f: savers(f) - before for f, before in used.items() if self._layers_using[f] > 1 or _is_frozen(f)}
        return _Backward(self, list(used), early)

    def hold_for_gradients(self, needed: list[Fetched]) -> None:
        needed = [fetched for fetched in needed if fetched in self.everything]
        self._is_backward = self._has_begun_backward = True
        self._until_gradient.update(needed)
        if backward.is_creating_graph():  # the new nodes save the weights, and no layer announces their turn
            self._until_step.update(needed)
        self._drop_unused(list(self._lingering))
        self.fetcher.for_pass(needed, backward=True)
        for fetched in needed:
            if fetched not in self._hears_gradient and not _is_frozen(fetched):
                self._hears_gradient.add(fetched)
                identities = list(map(id, fetched.params))
                grads.after_accumulation(fetched.params, self._after_gradient, identities)

    def let_go(self, done: list[Fetched]) -> None:
        self._until_gradient.subtract(fetched for fetched in done if self._until_gradient[fetched] > 0)
        self._recomputed.difference_update(done)
        self._drop_unused(done)

    def gradients_done(self, param: Tensor) -> None:
        """Every parameter that comes and goes with `param` has its gradient."""
        self._after_gradient(id(param))

    def around(self, tensor: Tensor, effect: Effect, method: Callable[[], T]) -> T:
        fetched, let_go = self._of_tensor[id(tensor)], self._hold(tensor)
        try:
            fetched.expect(tensor, effect)
            result = method()
            if effect is Effect.WRITES:
                fetched.after_write(tensor)
            elif not self._running and fetched.is_viewed():
                fetched.expect(tensor, Effect.SHARES)
            if result is tensor and effect is Effect.READS:
                self._lending.returned.append(fetched)
            is_new = isinstance(result, Tensor) and result is not tensor
            if is_new and (effect is Effect.SHARES or tensors.are_one(result, tensor)):
                self._follow(result, tensor)
            return result
        finally:
            let_go()

    def _follow(self, twin: Tensor, tensor: Tensor) -> None:
        """`detach`, and a slice that leaves nothing out, give no view but a second Python object for the tensor."""
        self._of_twin[id(twin)] = self._of_tensor[id(tensor)]
        weakref.finalize(twin, self._of_twin.pop, id(twin), None)
        weakref.finalize(twin, self._hold(tensor))

    def read(self, tensor: Tensor, start: int, length: int) -> Tensor:
        return self._of_tensor[id(tensor)].read(tensor, start, length)

    def hold(self, tensor: Tensor) -> Callable[[], None]:
        let_go = self._hold(tensor)
        self._of_tensor[id(tensor)].expect(tensor, Effect.SHARES)
        return let_go

    def _hold(self, tensor: Tensor) -> Callable[[], None]:
        fetched, held = self._touch(id(tensor)), self._lending.held
        held[fetched] += 1
        return lambda: held.subtract([fetched])

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Inside, a state dict's entries stay absent: a writer that holds them all needs no room for them."""
        before, self._saving = self._saving, True
        try:
            yield
        finally:
            self._saving = before

    def settle(self) -> None:
        """The passes are over. Weights that other code still refers to stay, and `refresh` brings them up to date."""
        for found in (self._running, self._until_gradient, self._until_step, self._recomputed, self._lending.returned):
            found.clear()
        self.fetcher.end_pass()
        self._lending.end_unused()
        self._drop_unused(self.everything)
        for fetched in self.everything:
            fetched.keep_changes()

    def refresh(self) -> None:
        for fetched in self.everything:
            if fetched.is_present:
                fetched.refresh()
        self.fetcher.peers.end_pass()

    def sweep(self) -> None:
        """Drops what was lent and is no longer referred to."""
        over = self._lending.end_unused()
        if len(self._lending) > 1 and self.roots:
            self._count_holders()
            over += self._lending.end_unused()
        self._drop_unused([*over, *self._lingering])

    def release(self) -> None:
        """Once nothing is left to fetch."""
        self._stop_listening()
        self.roots.clear()

    def _stop_listening(self) -> None:
        self.patches.undo()
        self._own.clear()
        self.looked_up.clear()

    def _count_holders(self) -> None:
        """Tying, and wrapping as LoRA does, read a parameter only to give it to another layer."""
        before, self._holders = self._holders, layers.holders(self._own)
        for identity, count in (self._holders - before).items():
            if identity in self._of_tensor:
                self._lending.discount(self._of_tensor[identity], identity, count - (identity not in before))

    def _fetched(self, values: Iterable[Tensor]) -> list[Fetched]:
        return [self._of_tensor[id(value)] for value in values if id(value) in self._of_tensor]

    def _is_in_layer(self) -> bool:
        """Calls that an exception has ended are forgotten."""
        while self._running and not self._running[-1].call.is_running():
            self._lingering.update(self._running.pop().used)
        return bool(self._running)

    def _begin_call(self) -> None:
        """With no layer running, one is called: for a forward pass, or to be recomputed in a backward pass."""
        self._is_backward = backward.current() is not None
        if self.roots and not self._is_backward and layers.structure(self._own) != self._structure:
            self.include()
        if self._has_begun_backward:
            self._has_begun_backward = False
            self._lingering.update(self._recomputed, () if self._is_backward else self._until_gradient)
            self._recomputed.clear()
            if not self._is_backward:
                self._until_gradient.clear()
        self.sweep()

    def _after_gradient(self, identity: int) -> None:
        if fetched := self._of_tensor.get(identity):
            self._until_gradient.pop(fetched, None)
            self.let_go([fetched])

    def _use(self, needed: list[Fetched]) -> None:
        if not needed:
            return
        if not self._running:
            self._until_step.update(needed)
        else:
            used = self._running[-1].used
            used.update({fetched: savers(fetched) for fetched in needed if fetched not in used})
        self.fetcher.for_pass(needed, backward=self._is_backward)

    def _touch(self, identity: int) -> Fetched:
        fetched = self._of_tensor[identity]
        if not self._is_in_layer():
            if not fetched.is_present and self._lending.is_due:
                self.sweep()
            self.fetcher.for_user(fetched, next(param.name for param in fetched.params if id(param) == identity))
            self._lending.lend(fetched)
        elif fetched not in self._running[-1].used:
            self._use([fetched])
        return fetched

    def _hand_out(self, identity: int) -> None:
        """Other code is about to get the tensor itself, and may give it to any operator."""
        if identity in self._of_tensor:
            fetched = self._touch(identity)
            if not self._running:
                # Some operators, such as collectives, write to a tensor and leave no trace.
                fetched.expect(next(param for param in fetched.params if id(param) == identity), Effect.SHARES)
                self._lending.hand_out(fetched, identity)

    def _hand_out_entry(self, identity: int) -> None:
        if not self._saving:
            self._hand_out(identity)

    def _drop_unused(self, candidates: Iterable[Fetched]) -> None:
        for fetched in candidates:
            self._lingering.discard(fetched)
            if not fetched.is_present or self._is_in_use(fetched) or fetched not in self.everything:
                continue
            if fetched.is_viewed():  # the view keeps its memory anyway, and may yet be written to
                self._lingering.add(fetched)
            else:
                fetched.drop()

    def _is_in_use(self, fetched: Fetched) -> bool:
        is_awaited = self._until_gradient[fetched] > 0 or fetched in self._until_step or fetched in self._recomputed
        return is_awaited or fetched in self._lending or any(fetched in running.used for running in self._running)


def _is_frozen(fetched: Fetched) -> bool:
    return fetched.params[0].stop_gradient


class _Backward(BackwardListener):
    """`early` has the weights that can go when the layer's inputs have their gradients, if the call's graph is done.

    For each it says how many of the graph's nodes have saved it.
    """

    def __init__(self, residency: Residency, used: list[Fetched], early: dict[Fetched, int]) -> None:
        self._residency, self._used, self._early = residency, used, early
        self.wants_end = bool(early)

    def begin(self) -> None:
        self._residency.hold_for_gradients(self._used)
        self._when_done = {fetched: savers(fetched) - nodes for fetched, nodes in self._early.items()}

    def end(self) -> None:
        self._residency.let_go([fetched for fetched, left in self._when_done.items() if savers(fetched) <= left])
