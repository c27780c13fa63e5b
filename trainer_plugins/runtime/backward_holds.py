"""Keeps groups on the device for their layers' backward passes.

Note [The backward pass of a layer]
Paddle has no hooks on a layer's backward pass, only on gradients. So one call of a layer is framed by two events:
- It *begins* when the first tensor that the layer has returned or kept gets its gradient. Its groups are fetched.
- It *ends* when the layer's inputs have theirs. A layer whose inputs need none never ends.

A group may go once no node that is still to run needs it. How we know depends on the group:
- Trained weights go when the last of them has its gradient.
- Frozen weights get none, and a tied one gets its own much later. They go at the end, if the nodes that saved them in
  this call have run. Paddle's count of a tensor's owners tells.
- Two cases are less certain: trained weights of which one gets no gradient, and a layer with an input whose gradient
  comes much later, as the encoder's states do in a decoder. Those go at the end of the *next* layer, if the count
  agrees. By then a `PyLayer`, which that count misses, has had its turn too.
Whatever is left goes at the next forward pass or the step.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.registry import Groups
from trainer_plugins.hooks import backward, gradient_hooks, hook_errors
from trainer_plugins.runtime.fetcher import Fetcher
from trainer_plugins.runtime.keeping import savers
from trainer_plugins.runtime.waves import Place, Stop, conductor

UNTIL_THE_STEP = "until the step"  # holds a group whose backward pass nothing will announce


class _Own:
    """What belongs to one micro-batch. It is itself the holder of a group that has just been recomputed."""

    def __init__(self) -> None:
        self.holds: dict[Group, set[Hashable]] = {}  # ours among each group's holders
        self.awaited: dict[Group, set[int]] = {}  # the tensors that have yet to get their gradient, by `id`
        self.unfinished: list[tuple[Group, int | None, Hashable]] = []  # with their floor and call, at the last end
        self.current: backward.Pass | None = None  # of which `awaited` is
        self.has_begun = False
        self.latest: _LayerBackward | None = None
        self.others_savers: Counter[Group] = Counter()  # what other micro-batches have added while this one waited


class BackwardHolds:
    def __init__(self, groups: Groups, fetcher: Fetcher) -> None:
        self._groups, self._fetcher = groups, fetcher
        self._own = _Own()
        self._hooked: set[int] = set()  # the tensors whose gradients we hear of

    def watch(
        self, place: Place, used: dict[Group, int | None], inputs: Iterable[Tensor], outputs: Iterable[Tensor]
    ) -> None:
        """`used` says, of each frozen or tied group, how many nodes the call has made that save it."""
        self._own.latest = _LayerBackward(self, place, used, inputs, outputs, self._own.latest)

    def own_savers(self, group: Group) -> int:
        """While the group is held, only this micro-batch's nodes change it."""
        return savers(group) - self._own.others_savers.get(group, 0)

    def set_aside(self, running: Iterable[Group]) -> Callable[[], None]:
        """See Note [Waves]. `running` are the groups of the micro-batch's unfinished calls."""
        own, self._own = self._own, _Own()
        before = {group: savers(group) for group in (*running, *own.holds)}

        def put_back() -> None:
            self._own = own
            for group, count in before.items():
                own.others_savers[group] += savers(group) - count

        return put_back

    def hold_recomputed(self, groups: Iterable[Group]) -> None:
        self._hold(groups, self._own)

    def before_recomputation(self) -> None:
        """If a backward pass has begun since the last one, what that one needed is no longer about to be used."""
        if self._own.has_begun:
            self._own.has_begun = False
            self._release(list(self._own.holds), {self._own})

    def clear(self) -> None:
        """No backward pass is under way."""
        while self._own.holds:
            group, holds = self._own.holds.popitem()
            group.holders -= holds
        self._own.awaited.clear()
        self._own.unfinished.clear()

    def forget(self, tensor: Tensor) -> None:
        self._hooked.discard(id(tensor))

    def begin(self, call: Hashable, place: Place, used: Iterable[Group]) -> None:
        if own := conductor.get():
            own.arrive(Stop(self._groups.with_companions(used), self._fetcher, place, True))
        needed = self._groups.with_companions(used)
        self._own.has_begun = True
        if (current := backward.current()) is not self._own.current:
            self._own.current = current
            self._own.awaited.clear()
        self._hold(needed, call)
        for group in needed:
            if backward.is_creating_graph():  # the new nodes save the weights, and no layer announces their turn
                group.holders.add(UNTIL_THE_STEP)
            if group not in self._own.awaited:
                self._await_gradients(group)
        self._fetcher.for_pass(needed, backward=True)

    def end(self, call: Hashable, floors: dict[Group, int | None], *, is_certain: bool) -> None:
        """A group with a floor is done when its count of savers is down to that."""
        certain = floors.items() if is_certain else ()
        done = [group for group, floor in certain if floor is not None and self.own_savers(group) <= floor]
        self._release(done, {call, self._own})
        earlier = [entry for entry in self._own.unfinished if entry[0] not in floors]
        self._own.unfinished = [(group, floor, call) for group, floor in floors.items() if group in self._own.holds]
        for group, floor, holder in earlier:
            if group in self._own.holds and self._is_down_to(floor, group):
                self._release([group], {holder, self._own})
        if earlier or not all(group.is_shared for group in done):
            self._fetcher.evict_unused()

    def _is_down_to(self, floor: int | None, group: Group) -> bool:
        return savers(group) <= len(group.tensors) if floor is None else self.own_savers(group) <= floor

    def _await_gradients(self, group: Group) -> None:
        """If a tensor is frozen, the others' gradients do not say that its nodes have run."""
        is_trained = not any([tensor.stop_gradient for tensor in group.tensors])
        self._own.awaited[group] = set(map(id, group.tensors if is_trained else ()))
        if not self._own.awaited[group] <= self._hooked:
            new = [tensor for tensor in group.tensors if id(tensor) not in self._hooked]
            gradient_hooks.after_accumulation(new, self._after_gradient, list(map(id, new)))
            self._hooked.update(map(id, new))

    def _after_gradient(self, identity: int) -> None:
        group = self._groups.by_tensor.get(identity)
        if group is not None and (awaited := self._own.awaited.get(group)):
            awaited.discard(identity)
            if not awaited:
                del self._own.awaited[group]
                group.holders -= self._own.holds.pop(group, set())
                self._fetcher.evict_unused()

    def _hold(self, groups: Iterable[Group], holder: Hashable) -> None:
        for group in groups:
            self._own.holds.setdefault(group, set()).add(holder)
            group.holders.add(holder)

    def _release(self, groups: list[Group], holders: set[Hashable]) -> None:
        for group in groups:
            group.holders -= holders
            if left := self._own.holds.pop(group, set()) - holders:
                self._own.holds[group] = left


class _LayerBackward:
    """Turns the gradients of one call's outputs and inputs into its beginning and end. A graph may run many times."""

    def __init__(
        self,
        holds: BackwardHolds,
        place: Place,
        used: dict[Group, int | None],
        inputs: Iterable[Tensor],
        outputs: Iterable[Tensor],
        previous: "_LayerBackward | None",
    ) -> None:
        self._holds, self._place, self._used = holds, place, used
        self._floors: dict[Group, int | None] = {}
        self._begun: set[int] = set()  # the outputs that have their gradient in this pass
        computed, sources = _computed(outputs), _computed(inputs)
        self._has_several_outputs, self._inputs, self._ended = len(computed) > 1, len(sources), 0
        self._first_output = weakref.ref(computed[0]) if computed else None
        self._follower: _LayerBackward | None = None  # the call that took the first output as an input
        for number, tensor in enumerate(computed):
            gradient_hooks.on_gradient(tensor, hook_errors.noting(partial(self._on_output, number)))
        for tensor in sources if computed else ():
            # Hooks run in the order in which they were made. This call has to end before the previous one begins.
            if previous and previous._first_output and previous._first_output() is tensor:
                previous._follower = self
            else:
                gradient_hooks.on_gradient(tensor, hook_errors.noting(self._on_input))

    def _on_output(self, number: int, gradient: Tensor) -> None:
        if self._follower and number == 0:
            self._follower._on_input(gradient)
        if not self._begun or number in self._begun:
            self._begun, self._ended = set(), 0
            if self._has_several_outputs:  # the next pass may come by another output
                backward.at_end(self._begun.clear)
            self._holds.begin(self, self._place, self._used)
            self._floors = {
                group: None if nodes is None else self._holds.own_savers(group) - nodes
                for group, nodes in self._used.items()
            }
        self._begun.add(number)

    def _on_input(self, _: Tensor) -> None:
        self._ended += 1
        if self._begun:
            self._holds.end(self, self._floors, is_certain=self._ended == self._inputs)


def _computed(values: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in values if not (tensor.stop_gradient or tensor.is_leaf)}.values())
