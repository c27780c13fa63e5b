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
from collections.abc import Hashable, Iterable
from functools import partial

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.registry import Groups
from trainer_plugins.hooks import backward, gradient_hooks, hook_errors
from trainer_plugins.hooks.saved_tensors import PackedWeight
from trainer_plugins.runtime.fetcher import Fetcher

UNTIL_THE_STEP = "until the step"  # holds a group whose backward pass nothing will announce
_RECOMPUTED = "recomputed"  # holds a group between its second forward pass and the backward pass that follows


def savers(group: Group) -> int:
    """It rises by one for each node of a gradient graph that saves one of the tensors, and falls when that has run."""
    return sum(map(PackedWeight.waiting_owners, group.tensors))


class BackwardHolds:
    def __init__(self, groups: Groups, fetcher: Fetcher) -> None:
        self._groups, self._fetcher = groups, fetcher
        self._holds: dict[Group, set[Hashable]] = {}  # our own among each group's holders
        self._awaited: dict[Group, set[int]] = {}  # the tensors that have yet to get their gradient, by `id`
        self._unfinished: list[tuple[Group, int | None, Hashable]] = []  # with their floor and call, at the last end
        self._pass: backward.Pass | None = None  # of which `_awaited` is
        self._hooked: set[int] = set()  # the tensors whose gradients we hear of
        self._has_begun = False
        self._latest: _LayerBackward | None = None

    def watch(self, used: dict[Group, int | None], inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
        """`used` says, of each frozen or tied group, how many nodes the call has made that save it."""
        self._latest = _LayerBackward(self, used, inputs, outputs, self._latest)

    def hold_recomputed(self, groups: Iterable[Group]) -> None:
        self._hold(groups, _RECOMPUTED)

    def before_recomputation(self) -> None:
        """If a backward pass has begun since the last one, what that one needed is no longer about to be used."""
        if self._has_begun:
            self._has_begun = False
            self._release(list(self._holds), {_RECOMPUTED})

    def clear(self) -> None:
        """No backward pass is under way."""
        while self._holds:
            group, holds = self._holds.popitem()
            group.holders -= holds
        self._awaited.clear()
        self._unfinished.clear()

    def forget(self, tensor: Tensor) -> None:
        self._hooked.discard(id(tensor))

    def begin(self, call: Hashable, used: Iterable[Group]) -> None:
        needed = self._groups.with_companions(used)
        self._has_begun = True
        if (current := backward.current()) is not self._pass:
            self._pass = current
            self._awaited.clear()
        self._hold(needed, call)
        for group in needed:
            if backward.is_creating_graph():  # the new nodes save the weights, and no layer announces their turn
                group.holders.add(UNTIL_THE_STEP)
            if group not in self._awaited:
                self._await_gradients(group)
        self._fetcher.for_pass(needed, backward=True)

    def end(self, call: Hashable, floors: dict[Group, int | None], *, is_certain: bool) -> None:
        """A group with a floor is done when its count of savers is down to that."""
        done = [group for group, floor in floors.items() if is_certain and floor is not None and savers(group) <= floor]
        self._release(done, {call, _RECOMPUTED})
        earlier = [entry for entry in self._unfinished if entry[0] not in floors]
        self._unfinished = [(group, floor, call) for group, floor in floors.items() if group in self._holds]
        for group, floor, holder in earlier:
            if group in self._holds and savers(group) <= (len(group.tensors) if floor is None else floor):
                self._release([group], {holder, _RECOMPUTED})
        if earlier or not all(group.is_shared for group in done):
            self._fetcher.evict_unused()

    def _await_gradients(self, group: Group) -> None:
        """If a tensor is frozen, the others' gradients do not say that its nodes have run."""
        is_trained = not any([tensor.stop_gradient for tensor in group.tensors])
        self._awaited[group] = set(map(id, group.tensors if is_trained else ()))
        if not self._awaited[group] <= self._hooked:
            new = [tensor for tensor in group.tensors if id(tensor) not in self._hooked]
            gradient_hooks.after_accumulation(new, self._after_gradient, list(map(id, new)))
            self._hooked.update(map(id, new))

    def _after_gradient(self, identity: int) -> None:
        group = self._groups.by_tensor.get(identity)
        if group is not None and (awaited := self._awaited.get(group)):
            awaited.discard(identity)
            if not awaited:
                del self._awaited[group]
                group.holders -= self._holds.pop(group, set())
                self._fetcher.evict_unused()

    def _hold(self, groups: Iterable[Group], holder: Hashable) -> None:
        for group in groups:
            self._holds.setdefault(group, set()).add(holder)
            group.holders.add(holder)

    def _release(self, groups: list[Group], holders: set[Hashable]) -> None:
        for group in groups:
            group.holders -= holders
            if left := self._holds.pop(group, set()) - holders:
                self._holds[group] = left


class _LayerBackward:
    """Turns the gradients of one call's outputs and inputs into its beginning and end. A graph may run many times."""

    def __init__(
        self,
        holds: BackwardHolds,
        used: dict[Group, int | None],
        inputs: Iterable[Tensor],
        outputs: Iterable[Tensor],
        previous: "_LayerBackward | None",
    ) -> None:
        self._holds, self._used = holds, used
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
            self._holds.begin(self, self._used)
            self._floors = {
                group: None if nodes is None else savers(group) - nodes for group, nodes in self._used.items()
            }
        self._begun.add(number)

    def _on_input(self, _: Tensor) -> None:
        self._ended += 1
        if self._begun:
            self._holds.end(self, self._floors, is_certain=self._ended == self._inputs)


def _computed(values: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in values if not (tensor.stop_gradient or tensor.is_leaf)}.values())
