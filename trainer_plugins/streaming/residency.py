"""All that one model, or several that share tensors, needs in order to run with its weights off the device."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from paddle.nn import Layer

from trainer_plugins.access.weight_access import WeightAccess
from trainer_plugins.checkpoint import exports, flex_entries, overwriting, transposes
from trainer_plugins.compat.paddle import layers, modes
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.converters import lookups, stacks
from trainer_plugins.converters.deferral import deferred
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.groups import housing
from trainer_plugins.groups.group import Group, Source
from trainer_plugins.groups.page_source import PageSource
from trainer_plugins.groups.registry import Groups
from trainer_plugins.hooks import backward, interception, layer_hooks, saved_hooks
from trainer_plugins.memory import filed, room
from trainer_plugins.runtime import layer_plans
from trainer_plugins.runtime.calls import Calls
from trainer_plugins.runtime.fetcher import Fetcher
from trainer_plugins.runtime.keeping import Spares, Staying
from trainer_plugins.runtime.outline import Outline


class Residency:
    """It owns the groups, and puts the hooks on the layers. After any change to its groups, call `include`."""

    def __init__(self) -> None:
        self.groups = Groups()
        self.fetcher = Fetcher(self.groups)
        self.roots: list[Layer] = []
        self.has_left_pages = False  # whether a step has ended, and its weights are still in pages that can give way
        self._calls = Calls(self.groups, self.fetcher, self._before_forward)
        self.access = WeightAccess(self.groups, self.fetcher, self._calls, self._hook_every_layer)
        self.access.residency = self  # type: ignore[attr-defined]  # a tensor knows only its keeper
        self._hooks = _Hooks(self._calls, self.access, self.groups)
        self._layers: list[Layer] = []
        self._structure: list[int] = []
        self._limit, self._hooks_every_layer, self._passes = 0, False, 0
        backward.watch()
        saved_hooks.watch()

    @staticmethod
    def of(tensor: Tensor) -> "Residency | None":
        return getattr(interception.keeper_of(tensor), "residency", None)

    def add(self, source: Source) -> Group:
        """The source has the values of its tensors, which leave any group that they were in, and the device."""
        for tensor in source.tensors:
            if id(tensor) in self.groups.by_tensor:
                self._forget(self.groups.isolate(tensor))
            interception.keep_values(tensor, self.access)
        self.fetcher.forget()
        return self.groups.add(source)

    def keep_with(self, spares: Spares) -> None:
        """From now on it keeps on the device what there is room for."""
        if self.fetcher.spares is not spares:
            self.keep_nothing()
            self.fetcher.spares = spares
            self.fetcher.staying = Staying(spares.pressure, self.access.borrowed.end_unused)
            self.fetcher.evict_unused([group for group in self.groups if group.source.stays])

    def keep_nothing(self) -> None:
        if self.fetcher.spares:
            self.fetcher.spares.drop(even_lasting=True)
        self.fetcher.spares = self.fetcher.staying = None

    def unpage(self, take: Callable[[Tensor], object] | None = None) -> None:
        """Makes plain tensors of the pages that a step has left behind. `take` gets those that may leave the device."""
        if not self.has_left_pages:
            return
        self._calls.end_step()
        self.access.borrowed.returned.clear()
        self.access.borrowed.end_unused()
        try:
            for group, source in [(one, one.source) for one in self.groups if isinstance(one.source, PageSource)]:
                group.bring()
                may_leave = take and not group.is_in_other_hands() and group.source.size <= room.on_host()
                self.remove(group)
                source.release()
                if take and may_leave:
                    for tensor in group.tensors:
                        take(tensor)
            self.has_left_pages = False
        finally:
            self.include() if self.groups else self.release()

    def remove(self, group: Group) -> None:
        """The caller gives the tensors their values."""
        self._forget(group)
        for tensor in group.tensors:
            self._calls.backward.forget(tensor)
            interception.keep_values(tensor, None)

    def absorb(self, other: "Residency") -> None:
        other.unpage()
        other.settle()
        roots = list(other.roots)
        other.release()
        for group in other.groups:
            if group.is_present:
                group.evict()
            self.add(group.source)
        self._passes = 0
        self.include(*roots)

    def regroup(self, limit: int) -> None:
        """Joins the tensors from the host in groups of at most `limit` bytes. Their homes move."""
        self.settle()
        self._limit, outline = limit, Outline(self.roots)
        alone = set(map(id, lookups.tables(outline.layers, self.groups).values()))
        alone |= {id(stack) for own in stacks.on_host(outline.layers, self.groups).values() for stack in own}
        alone |= {key for key, is_long in layer_plans.listed_experts(outline, self.groups, limit).items() if is_long}
        self.groups.regroup(layer_plans.host_groups(outline, self.groups, limit, alone))
        self.fetcher.forget()
        self.include()

    def include(self, *roots: Layer) -> None:
        """Serves these models too, and looks anew at what each layer uses."""
        below = {layer for root in roots for layer in layers.eager_layers(root) if layer is not root}
        self.roots = [root for root in dict.fromkeys([*self.roots, *roots]) if root not in below]
        outline = Outline(self.roots)
        tables = lookups.tables(outline.layers, self.groups)
        stacked = stacks.on_host(outline.layers, self.groups)
        in_parts = {layer: [table] for layer, table in tables.items()} | stacked
        plans = layer_plans.plan_layers(outline, self.groups, self._limit, in_parts, everywhere=self._hooks_every_layer)
        self.access.stacks.follow(stacked)
        self.fetcher.has_experts = bool(stacked) or any(group.is_routed for group in self.groups)
        self._calls.follow(self.roots, plans, self.groups.of(tables.values()))
        self._hooks.place(outline.layers, plans, {layer: partial(lookups.around, self.groups) for layer in tables})
        self._layers, self._structure = outline.layers, layers.structure(outline.layers)
        self.access.follow(outline.layers)
        self.fetcher.reads_files = any(map(housing.bytes_read, self.groups.host_copies()))

    def watch(self, layer: Layer) -> None:
        """For a layer that is still being built: reading one of its tensors fetches it."""
        self._hooks.watch(layer)

    def set_aside(self) -> Callable[[], None]:
        """See Note [Waves]."""
        return self._calls.set_aside()

    def end_micro_batch(self) -> None:
        """Its backward pass holds nothing any more."""
        self._calls.backward.clear()

    def settle(self) -> None:
        """The passes are over. Groups that other code still refers to stay, and `refresh` brings them up to date."""
        self._calls.end_step()
        self.fetcher.end_pass()
        self.access.borrowed.returned.clear()
        self.access.borrowed.end_unused()
        self.fetcher.evict_unused()
        for group in self.groups:
            if group.is_rounded:
                group.switch(for_pass=False)
            group.refresh()  # if an exception has cut the last step short
            group.keep_changes()
        filed.forget_computed()

    def begin_update(self) -> None:
        """The step is about to change the sources. A custom clip may have brought groups up since `settle`."""
        if self.fetcher.spares:
            self.fetcher.spares.drop()
        self.fetcher.evict_unused([group for group in self.groups if group.is_present])
        for group in self.fetcher.present:
            group.begin_update()

    def refresh(self) -> None:
        """The step has changed the sources. A group that came up meanwhile may have missed that too."""
        present = [group for group in self.groups if group.is_present]
        for group in present:
            group.begin_update()
        self.fetcher.evict_unused(present)
        for group in self.fetcher.present:
            group.refresh()
        self.fetcher.peers.end_pass()

    def release(self) -> None:
        """Takes the hooks off, once nothing is left to fetch."""
        self._hooks.undo()
        self.roots, self._layers, self._structure = [], [], []
        self._calls.follow([], {}, [])
        self.access.follow(())
        self.access.stacks.follow({})

    def _forget(self, group: Group) -> None:
        self.fetcher.forget()
        if self.fetcher.staying:
            self.fetcher.staying.forget(group)
        self.access.borrowed.end(group)
        self.groups.remove(group)

    def _before_forward(self) -> None:
        if self.has_left_pages and modes.has_gradients():  # another optimizer is going to take them as they are
            self.unpage()
        if layers.structure(self._layers) != self._structure:
            self.include()
        self.access.sweep()
        if self.fetcher.spares:
            self.fetcher.spares.begin_pass(has_gradients=modes.has_gradients())
        self.groups.rejoin()
        self._passes += 1
        if self._passes == 2 and self.fetcher.reads_files:  # one pass reads no more than loading would have
            housing.use_spare_ram(self.groups.host_copies())
            self.fetcher.reads_files = any(map(housing.bytes_read, self.groups.host_copies()))

    def _hook_every_layer(self) -> None:
        if not self._hooks_every_layer:
            self._hooks_every_layer = True
            self.include()


class _Hooks:
    """Every layer's attributes and state dicts are watched. Only a layer with a plan has its calls wrapped."""

    def __init__(self, calls: Calls, access: WeightAccess, groups: Groups) -> None:
        self._calls, self._access, self._groups = calls, access, groups
        self._watched: dict[Layer, Patches] = {}
        self._wrapped: dict[Layer, Patches] = {}
        self._converters: dict[Layer, Callable[..., Any]] = {}

    def place(
        self, found: Iterable[Layer], planned: Iterable[Layer], converters: dict[Layer, Callable[..., Any]]
    ) -> None:
        """A converter gets a layer, what would run it, and the call's arguments."""
        eager = dict.fromkeys(found)
        for layer in [layer for layer in self._watched if layer not in eager or layers.is_compiled(layer)]:
            self._watched.pop(layer).undo()  # `to_static` must not trace them
        for layer in eager:
            self.watch(layer)
        for layer in self._wrapped.keys() - set(planned):
            self._wrapped.pop(layer).undo()
        for layer in set(planned) - self._wrapped.keys():
            self._wrapped[layer] = Patches()
            layer_hooks.around_call(layer, partial(self._around, layer), self._wrapped[layer])
        self._converters = converters

    def watch(self, layer: Layer) -> None:
        if layer not in self._watched:
            patches = self._watched[layer] = Patches()
            if not layers.is_compiled(layer):
                layer_hooks.watch_attributes(layer, self._access.hand_out, self._access.list_out, patches)
            layer_hooks.watch_state_dict(layer, self._access.hand_out_entry, patches)
            flex_entries.watch(layer, self._access.hand_out, patches)
            transposes.in_save_pretrained(layer, patches)
            exports.from_the_host(layer, patches)
            overwriting.before_save_pretrained(layer, self._groups, patches)

    def undo(self) -> None:
        self.place((), (), {})

    def _around(self, layer: Layer, original: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        if layer in deferred.get():
            return original(*inputs, **options)
        if converter := self._converters.get(layer):
            original = partial(converter, layer, original)
        return self._calls.around(layer, original, *inputs, **options)
