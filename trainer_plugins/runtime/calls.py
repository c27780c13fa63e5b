"""Keeps groups on the device while their layers run forward.

A call holds the groups of its layer's plan, and any other that its code touches. When it returns it hands them to
`BackwardHolds`, which fetches them again when their turn comes.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from threading import get_ident
from typing import Any

import paddle
from paddle.nn import Layer

from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle import layers, modes
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.registry import Groups
from trainer_plugins.hooks import backward, hook_errors, saved_hooks, turns
from trainer_plugins.hooks.interception import Effect
from trainer_plugins.planning.depths import ahead
from trainer_plugins.runtime.backward_holds import UNTIL_THE_STEP, BackwardHolds
from trainer_plugins.runtime.experts import Experts, SavedExperts
from trainer_plugins.runtime.fetcher import Fetcher
from trainer_plugins.runtime.layer_plans import LayerPlan
from trainer_plugins.runtime.saved_views import SavedViews
from trainer_plugins.runtime.waves import Place, Stop, conductor, is_in_strand

_is_frozen = attrgetter("stop_gradient")


class Call:
    def __init__(self, plan: LayerPlan) -> None:
        self.plan, self.thread = plan, get_ident()
        self.used: dict[Group, int | None] = {}  # with the count of savers before it, of a frozen or tied group
        self.saver: SavedExperts | None = None  # its own, or that of a call around it


class Calls:
    def __init__(self, groups: Groups, fetcher: Fetcher, before_forward: Callable[[], None]) -> None:
        """`before_forward` is called when a layer is called with none running, and no backward pass either."""
        self.running: list[Call] = []  # the outermost first
        self.backward = BackwardHolds(groups, fetcher)
        self.experts = Experts(groups, fetcher)
        self.twins: dict[int, Group] = {}  # further Python objects for a group's tensors, by `id`
        self._groups, self._fetcher, self._before_forward = groups, fetcher, before_forward
        self._plans: dict[Layer, LayerPlan] = {}
        self._roots: list[Layer] = []
        self._tied: set[Group] = set()
        self._viewing: set[type] = set()  # kinds of layer whose graphs have saved views of a weight

    def follow(self, roots: list[Layer], plans: dict[Layer, LayerPlan], tables: list[Group]) -> None:
        """`tables` are the groups that an embedding uses too, although its plan does not fetch them."""
        self._roots, self._plans = roots, plans
        users = Counter([*tables, *(group for plan in plans.values() for group in plan.groups)])
        self._tied = {group for group, count in users.items() if count > 1}
        needs = {tuple(plan.groups) for plan in plans.values() if plan.groups} or {(group,) for group in self._groups}
        self._fetcher.ahead = ahead([sum(group.source.size for group in need) for need in needs])
        for group in self._groups:
            group.is_shared = group in self._tied and len(group.tensors) > 1

    def around(self, layer: Layer, original: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        """Stands in for a call of the layer."""
        if not paddle.in_dynamic_mode():  # `to_static` is tracing it
            return original(*inputs, **options)
        if self.running and turns.is_mine():
            return self._call(layer, original, inputs, options)
        return turns.taking(hook_errors.delivering, self._outermost, layer, original, inputs, options)

    def use(self, needed: Iterable[Group]) -> None:
        """The innermost running layer needs them."""
        call = self.running[-1]
        if new := [group for group in self._groups.with_companions(needed) if group not in call.used]:
            is_counted, is_backward = modes.has_gradients(), backward.is_running()
            if own := conductor.get():
                own.arrive(Stop(new, self._fetcher, call.plan.place, is_backward, is_backward))
                new = self._groups.with_companions(new)  # another micro-batch may have split a tensor off
            for group in new:
                group.holders.add(call)
                is_early = is_counted and (group in self._tied or any(map(_is_frozen, group.tensors)))
                call.used[group] = self.backward.own_savers(group) if is_early else None
            self._fetcher.for_pass(new, backward=is_backward)

    def save_as_expert(self, group: Group, place: Place, weight: Tensor) -> None:
        """Until the innermost running layer returns. See Note [Experts in the backward pass]."""
        if modes.has_gradients():
            call = self.running[-1]
            call.saver = call.saver or self._saver_around() or SavedExperts(self.experts)
            call.saver.watch(group, place, weight)
            saved_hooks.join(call.saver)

    def set_aside(self) -> Callable[[], None]:
        """See Note [Waves]."""
        running, self.running = self.running, []
        used = [group for call in running for group in call.used]
        put_back_holds = self.backward.set_aside(used)

        def put_back() -> None:
            self.running = running
            put_back_holds()
            for group in used:
                if group.shows_originals:  # to another micro-batch's code
                    group.switch(for_pass=True)

        return put_back

    def end_step(self) -> None:
        """No graph that exists will run with the weights as they are."""
        self.backward.clear()
        self.experts.clear()
        for group in self._fetcher.present:
            group.holders -= {UNTIL_THE_STEP, *(holder for holder in tuple(group.holders) if type(holder) is Call)}

    def _outermost(self, layer: Layer, original: Callable[..., Any], inputs: tuple, options: dict[str, Any]) -> Any:
        is_forward = not backward.is_running()
        self.running.clear()
        if is_forward:
            self.backward.clear()
            if not is_in_strand():
                self.experts.clear()
            self._before_forward()
        else:
            self.backward.before_recomputation()
        try:
            outputs = self._call(layer, original, inputs, options)
        finally:
            self.running.clear()
        if is_forward and layer in self._roots:
            self._fetcher.evict_unused()
            self._fetcher.end_pass()
            self._fetcher.peers.end_pass()
        return outputs

    def _call(self, layer: Layer, original: Callable[..., Any], inputs: tuple, options: dict[str, Any]) -> Any:
        if (plan := self._plans.get(layer)) is None:
            return original(*inputs, **options)
        call, depth = Call(plan), len(self.running)
        try:
            self.running.append(call)
            self.use(plan.groups)
            for part, expert in enumerate(plan.experts):
                self.save_as_expert(expert, plan.place._replace(part=part), expert.tensors[0])
            for identity in plan.exposed:
                if group := self._groups.by_tensor.get(identity):
                    group.expect(group.member(identity), Effect.SHARES)
            if type(layer) in self._viewing and modes.has_gradients():
                saver = SavedViews(self._groups, self._fetcher, call.used)
                outputs = saved_hooks.around(saver, partial(original, *inputs, **options), is_first=True)
            else:
                outputs = original(*inputs, **options)
            del self.running[depth:]
            self._returned(call, [inputs, options], outputs)
        finally:
            del self.running[depth:]
            for group in call.used:
                group.holders.discard(call)
            if call.saver and call.saver is not self._saver_around():
                saved_hooks.leave(call.saver)
        self._evict(call)
        return outputs

    def _saver_around(self) -> SavedExperts | None:
        return next((call.saver for call in self.running if call.saver), None)

    def _returned(self, call: Call, inputs: object, outputs: object) -> None:
        results = layers.results_in(outputs)
        # The layer may have returned a weight itself.
        if returned := [*self._groups.of(results), *filter(None, map(self.twins.get, map(id, results)))]:
            self._use_outside(returned)
        used = call.used
        if call.saver:
            used = {group: before for group, before in used.items() if not call.saver.serves(group)}
        if not (used and modes.has_gradients()):
            return
        if backward.is_running():
            self.backward.hold_recomputed(used)
        for group in () if results else used:  # they are in an object that we cannot look into
            group.holders.add(UNTIL_THE_STEP)
        savers = self.backward.own_savers
        nodes = {group: None if before is None else savers(group) - before for group, before in used.items()}
        # An auxiliary loss that the layer keeps leads back to its weights as an output does.
        further = [*layers.kept_by(call.plan.inner), *layers.attributes_of(outputs)]
        self.backward.watch(call.plan.place, nodes, layers.tensors_in(inputs), [*results, *further])

    def _use_outside(self, needed: list[Group]) -> None:
        if self.running:
            return self.use(needed)
        for group in needed:
            group.holders.add(UNTIL_THE_STEP)
        self._fetcher.for_pass(self._groups.with_companions(needed), backward=backward.is_running())

    def _evict(self, call: Call) -> None:
        leaving = [group for group in call.used if not group.holders]
        if not all([group.is_shared for group in leaving]):
            self._fetcher.evict_unused()
        stays = any([group.is_present and group.is_viewed() for group in leaving])
        if stays and modes.has_gradients() and not versions.is_paddle_2():
            self._viewing.add(type(call.plan.layer))
