"""Gives other code an ordinary tensor whenever it touches a streamed or sharded one.

There are two ways in: a method of the tensor is called, or the tensor is read from a layer or a state dict. While a
layer runs, the touched group becomes one of that call's, and comes back for its backward pass. Otherwise it is
borrowed: see Note [Borrowed groups].
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import TypeVar

import paddle
from paddle.nn import Layer

from trainer_plugins.access.borrowed_weights import BorrowedWeights
from trainer_plugins.compat.paddle import callers, layers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.converters.stacks import Stacks
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.registry import Groups
from trainer_plugins.hooks import backward, turns
from trainer_plugins.hooks.interception import Effect, ValueKeeper
from trainer_plugins.runtime.calls import Calls
from trainer_plugins.runtime.fetcher import Fetcher

T = TypeVar("T")


class WeightAccess(ValueKeeper):
    def __init__(self, groups: Groups, fetcher: Fetcher, calls: Calls, on_stray_layer: Callable[[], None]) -> None:
        """`on_stray_layer` is called when a layer that has no hooks runs outside the block that stands in for it."""
        self.borrowed, self.stacks = BorrowedWeights(), Stacks(groups, calls)
        self.stacked = self.stacks.by_tensor
        self._groups, self._fetcher, self._calls, self._on_stray_layer = groups, fetcher, calls, on_stray_layer
        self._layers: Iterable[Layer] = ()
        self._holders: Counter[int] = Counter()  # how many of those layers have each parameter, by its `id`
        self._is_saving = False

    def around(self, tensor: Tensor, effect: Effect, method: Callable[[], T]) -> T:
        return turns.taking(self._around, tensor, effect, method)

    def item(self, tensor: Tensor, index: object) -> Tensor | None:
        return turns.taking(self.stacks.item, tensor, index)

    def read(self, tensor: Tensor, start: int, length: int) -> Tensor:
        group = self._groups.by_tensor[id(tensor)]
        return turns.taking(group.source.read, group.index(id(tensor)), start, length)

    def has_values_in_place(self, tensor: Tensor) -> bool:
        return super().has_values_in_place(tensor) and not self._groups.by_tensor[id(tensor)].is_rounded

    def hold(self, tensor: Tensor) -> Callable[[], None]:
        return turns.taking(self._hold, tensor, Effect.SHARES)

    def hand_out(self, identity: int) -> None:
        """Other code is about to get the tensor with this `id`, and may give it to any operator."""
        if (group := self._groups.by_tensor.get(identity)) is not None:
            running = self._calls.running[-1:]  # another thread may be changing the list
            is_ordinary = running and group in running[-1].used and running[-1].plan.is_stock
            if not (is_ordinary and running[-1].thread == get_ident()) and paddle.in_dynamic_mode():
                turns.taking(self._hand_out, identity)

    def hand_out_entry(self, identity: int) -> None:
        """The same for an entry of a state dict."""
        if not self._is_saving:
            self.hand_out(identity)

    def list_out(self, values: Iterable[Tensor]) -> None:
        """Other code is going over a layer's tensors. That streams none, but it may write to those that are there."""
        if (staying := self._fetcher.staying) and not self._calls.running and paddle.in_dynamic_mode():
            turns.unless_taken(partial(staying.bring_back, self._groups.of(values := list(values))))
        if (running := self._calls.running) and turns.is_mine() and not running[-1].plan.is_stock:
            for tensor in values:
                if group := self._groups.by_tensor.get(id(tensor)):
                    group.expect(tensor, Effect.SHARES)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Inside, a state dict's entries stay absent: a writer that holds them all needs no room for them."""
        before, self._is_saving = self._is_saving, True
        try:
            yield
        finally:
            self._is_saving = before

    def follow(self, found: Iterable[Layer]) -> None:
        self._layers = found
        self._count_holders()

    def sweep(self) -> None:
        """Evicts what was borrowed and is no longer referred to."""
        self.borrowed.end_unused()
        if len(self.borrowed) > 1 and self._layers:
            self._count_holders()
            self.borrowed.end_unused()
        self._fetcher.evict_unused()

    def _around(self, tensor: Tensor, effect: Effect, method: Callable[[], T]) -> T:
        if effect is Effect.READS and self._is_recomputing_with(self._groups.by_tensor[id(tensor)]):
            return method()
        let_go, running = self._hold(tensor, effect), self._calls.running
        group = self._groups.by_tensor[id(tensor)]
        try:
            if running and not running[-1].plan.is_stock:
                group.expect(tensor, Effect.SHARES)
            result = method()
            if not running and effect is not Effect.WRITES and group.is_viewed():
                group.expect(tensor, Effect.SHARES)
            if result is tensor:
                self.borrowed.returned.extend([group] * (effect is Effect.READS))
            elif isinstance(result, Tensor) and (effect is Effect.SHARES or tensors.are_one(result, tensor)):
                self._follow_twin(result, tensor)
            return result
        finally:
            let_go()

    def _follow_twin(self, twin: Tensor, tensor: Tensor) -> None:
        """`detach`, and a slice that leaves nothing out, give no view but a second Python object for the tensor."""
        self._calls.twins[id(twin)] = self._groups.by_tensor[id(tensor)]
        weakref.finalize(twin, self._calls.twins.pop, id(twin), None)
        weakref.finalize(twin, self._hold(tensor, Effect.READS))

    def _hold(self, tensor: Tensor, effect: Effect) -> Callable[[], None]:
        group, holder = self._touch(tensor), object()
        group.expect(tensor, effect)
        group.holders.add(holder)
        return partial(group.holders.discard, holder)

    def _hand_out(self, identity: int) -> None:
        group = self._groups.by_tensor[identity]
        if identity in self.stacked and self.stacks.can_wait(identity):
            return
        if callers.is_describing() or self._is_recomputing_with(group):
            return
        if not group.is_present and len(group.tensors) > 1 and callers.is_layer_reading(identity):
            self._on_stray_layer()
        group = self._touch(group.member(identity))
        # Some operators, such as collectives, write to a tensor and leave no trace.
        if not (self._calls.running and self._calls.running[-1].plan.is_stock):
            group.expect(group.member(identity), Effect.SHARES)
        if not self._calls.running:
            self.borrowed.hand_out(group, identity)

    def _touch(self, tensor: Tensor) -> Group:
        group = self._groups.by_tensor[id(tensor)]
        if id(tensor) in self.stacked:
            self.stacks.keep_changes(tensor)
        if self._calls.running:
            if group not in self._calls.running[-1].used:
                # Held for as long as the outer layer runs, it should not bring its whole block along.
                self._calls.use([group := self._groups.split_off(tensor)])
            return group
        for_pass = backward.is_running()
        if not group.is_present:
            if self.borrowed.is_due:
                self.sweep()
            group = self._groups.split_off(tensor, for_good=False)  # the code pays for no more than it touches
            self._fetcher.for_user(group, tensor.name, for_pass=for_pass)
        elif group.shows_originals if for_pass else group.is_rounded:
            group.switch(for_pass=for_pass)
        self.borrowed.lend(group)
        return group

    def _is_recomputing_with(self, group: Group) -> bool:
        """Whether stock code runs a part of a block again, in that block's backward pass."""
        is_held = group.is_present and group.holders and not group.shows_originals
        is_held = is_held and not self._calls.running and backward.is_running()
        return bool(is_held) and not callers.is_for_user()

    def _count_holders(self) -> None:
        """Tying, and wrapping as LoRA does, read a parameter only to give it to another layer."""
        before, self._holders = self._holders, layers.holders(self._layers)
        for identity, count in (self._holders - before).items():
            if group := self._groups.by_tensor.get(identity):
                self.borrowed.discount(group, identity, count - (identity not in before))
