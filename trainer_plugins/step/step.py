"""The step itself: collect, reduce, clip, update, publish."""

from collections.abc import Callable, Collection, Sequence
from itertools import islice

import numpy as np

from trainer_plugins.access.gradient_access import GradientAccess
from trainer_plugins.access.state_access import StateAccess
from trainer_plugins.compat.paddle import devices, grads, meshes, scalers
from trainer_plugins.compat.paddle.slots import Slot, StateTables
from trainer_plugins.compat.paddle.tensors import Tensor, local, number
from trainer_plugins.foundation import dtypes, progress
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.exchange import Edited
from trainer_plugins.parallel.fingerprints import changed_on_some_ranks
from trainer_plugins.parallel.schedule import Request
from trainer_plugins.step import norms, saved_state
from trainer_plugins.step.assembly import Assembly
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.step.clipping import Clipper
from trainer_plugins.step.handover import Handover
from trainer_plugins.updates.lane import Lane

_UNSCALED_PAGED = 8  # pieces at a time, so that the other blocks can give way


class Step:
    """Carries out a blueprint. Building it moves whatever state the optimizer has into the lanes."""

    def __init__(
        self,
        blueprint: Blueprint,
        link: Link,
        on_touch: Callable[[], None],
        *,
        trusts_state: bool,
        earlier: Handover | None,
    ) -> None:
        """
        Args:
            on_touch: Called before other code is shown a gradient.
            trusts_state: Whether loaded state is known to come with weights that fit the model.
            earlier: The state of the step that this one replaces.
        """
        self.blueprint, self.link, self._trusts_state = blueprint, link, trusts_state
        self._tables = StateTables(blueprint.optimizer)
        # This frees the device before anything is allocated on it.
        self._tables.move(link.to_host, blueprint.keys - (earlier.keys() if earlier else set()))
        if earlier and earlier.is_private and link.remote:
            devices.free_cache()
        self.assembly = assembly = Assembly(blueprint, link)
        self.lanes, self.exchange, self.residency = assembly.lanes, assembly.exchange, assembly.residency
        self.clipper = Clipper(blueprint, self.lanes, self.exchange, link)
        self.gradients = GradientAccess(
            blueprint.optimizer, blueprint.parallel, self.lanes, self.exchange, assembly.sharded_gradients, on_touch
        )
        shards = assembly.hidden_state()
        self.hides_state = bool(shards)  # whether the optimizer's tables need this step to show it
        self.state, self._hidden = StateAccess(self._tables, shards, link), list[Edited](shards.values())
        copies = [self._gradient_copies(lane) for lane in self.lanes if lane.traits.level == 1]
        self._edited = [*assembly.edited_weights, *assembly.sharded_gradients, *copies, *self._hidden]
        self._load_job = self.exchange.job(self._check_all_load)
        self.load_state(earlier)

    def __call__(self, chosen: Collection[int] | None = None) -> None:
        """Updates the parameters whose `id` is `chosen`, or else all that have a gradient."""
        try:
            with self.link.meter.stepping():
                self._run(chosen)
        finally:
            self.link.drain()
            for lane in self.lanes:
                lane.gradients.end_step()

    def _run(self, chosen: Collection[int] | None) -> None:
        with devices.stage("collect gradients"):
            present = self._gradients()
        if chosen is not None:
            masks = [np.array([id(param) in chosen for param in lane.settings.params]) for lane in self.lanes]
            present = [active & mask for active, mask in zip(present, self.exchange.anywhere(masks), strict=True)]
        with devices.stage("clip"):
            scales = self.clipper.scales_for(present)
        self._create_state(present)  # as stock does: after the clip, and even on an overflow
        if scales is None:  # overflow: the scaler backs off and no state moves
            return
        self.link.drain()  # an upload may still be reading weights on the host
        if self.residency:
            self.residency.begin_update()
        ready = self.link.mark() if self.blueprint.placement.offload else None
        overlaps = not (self.exchange.sharded or self.state.is_exposed)  # the update goes on beside the next pass
        for lane, update, active, scale in zip(self.lanes, self.assembly.updates, present, scales, strict=True):
            if active.any():
                with devices.stage("update"):
                    lane.state.store.before_update(active)
                    update.apply(active, scale, ready, overlaps=overlaps)
                lane.advance_powers(active)
        if not overlaps or self.state.is_exposed:  # an option's own function may just have looked at the state
            self.link.worker.finish()
        with devices.stage("publish weights"):
            self.exchange.publish(present)
        self.state.refresh()
        if self.residency:
            self.residency.refresh()

    def unscale(self, scale: Tensor, *, chosen: Callable[[Lane], bool] = lambda _: True) -> list[Tensor]:
        """The scaler's part of the step, for the `chosen` lanes. Returns overflow flags, still on the device."""
        flags = []
        for lane, active in zip(self.lanes, self._gradients(), strict=True):
            if not chosen(lane):
                continue
            if lane.gradients.is_kept():
                lane.gradients.multiply_kept(1 / float(scale))
            column = lane.gradients.column
            if column.on_host and (lane.gradients.taken or column.dtype in dtypes.HALF):
                # The norm's pass finds an overflow, and the update's pass unscales.
                lane.gradients.scale.unscale(number(scale))
                continue
            # Some devices' kernels take a byte of scratch for each element of an operand, so those are kept short.
            found = (gradient for _, gradient in norms.pieces(lane, np.where(active, 0, norms.NO_SUM), parts=4))
            while together := list(islice(found, _UNSCALED_PAGED if column.is_paged else None)):
                flags += scalers.unscale(together, scale)
        return flags

    def clear_gradients(self, *, set_to_zero: bool) -> None:
        for late in self.clipper.late.values():
            late.forget()
        self.gradients.clear_all(self.lanes, set_to_zero=set_to_zero)

    def release(self) -> set[str]:
        """Leaves a plain model behind, and the state where it is. Returns the parameters that lose a gradient."""
        self._take_changes()
        self.link.worker.finish()
        held = {param.name for lane in self.lanes for param in lane.gradients.held_parameters()}
        self.clipper.release()
        self.gradients.release()
        self.assembly.release()
        self.residency = None
        return held

    def before_loading_state(self) -> None:
        if self.exchange.sharded:
            self._load_job.before_change()

    @progress.bar(progress.LOADING_STATE)
    def load_state(self, earlier: Handover | None = None) -> None:
        """Replaces the lanes' state by what the optimizer's tables hold, and leaves views of it in the tables."""
        self.link.worker.finish()
        self._resumed = self._tables.loaded and not self._trusts_state
        self.state.forget()
        saved = self._tables.remove(self.blueprint.keys)
        self._tables.watch(self.link.worker.finish, self.state.show_paged)
        for lane in self.lanes:
            lane.state.exists[:] = False
        everyone = [(lane, param) for lane in self.lanes for param in range(len(lane.state.slots))]
        discard = host_memory.Discarder()
        for lane, param in self._in_order(everyone):
            if found := [slot for slot in lane.state.slots[param] if slot.key in saved]:
                tensor = lane.settings.params[param]
                values = {slot.key: saved.pop(slot.key) for slot in found}
                values |= earlier.take(list(values)) if earlier else {}
                values = {slot.key: _own(tensor, slot, values[slot.key]) for slot in found}
                self._create(lane, param, dict(values))
                for value in values.values() if earlier and earlier.is_private else ():
                    discard(value)
        for key, tensor in earlier.held.items() if earlier else ():
            self.state.adopt(key, tensor)

    def give_up_state(self) -> Handover:
        """For the step that replaces this one."""
        self.link.worker.finish()
        self.clipper.release()
        is_private = not self.state.is_exposed
        self.state.take_changes()
        self.exchange.meet(self._hidden)
        return Handover(self.state, self.exchange, is_private=is_private)

    def _check_all_load(self, request: Request) -> None:
        if request.askers < self.exchange.count:
            raise changed_on_some_ranks("the optimizer's state")

    def _gradient_copies(self, lane: Lane) -> Edited:
        def read(index: int) -> Tensor | None:
            if lane.gradients.taken:
                return lane.gradients.column.view(lane.layout.places[index])
            return grads.of(lane.settings.params[index])

        names = [f"the gradient of {param.name}" for param in lane.settings.params]
        return self.assembly.copies(self.gradients.touched[lane], read, names)

    def _take_changes(self) -> None:
        """Ends the passes, and keeps what other code has done to weights, gradients and state."""
        self.state.take_changes()
        for late in self.clipper.late.values():
            late.apply()
        self.gradients.begin_step()
        if self.residency:
            self.residency.settle()
        for lane in self.lanes:
            lane.gradients.flush()
        self.exchange.meet(self._edited)

    def _gradients(self) -> list[np.ndarray]:
        """Which parameters have a gradient. The scaler may have asked already, and they are reduced only once."""
        self._take_changes()
        for lane in self.lanes:
            lane.weights.check()
        present = self.exchange.anywhere([lane.gradients.collect() for lane in self.lanes])
        self.exchange.reduce(present)
        self.gradients.reduced()
        return present

    def _create_state(self, present: Sequence[np.ndarray]) -> None:
        """As in stock training, a parameter gets its state with its first gradient."""
        if not self._resumed and all(lane.state.exists.all() for lane in self.lanes):
            return
        new = [
            (lane, int(p))
            for lane, on in zip(self.lanes, present, strict=True)
            for p in np.flatnonzero(on & ~lane.state.exists)
        ]
        if self._resumed:
            loaded = [lane.settings.params[p] for lane in self.lanes for p in np.flatnonzero(lane.state.exists)]
            lacking = [lane.settings.params[p] for lane, p in new if lane.state.slots[p]]
            saved_state.check_no_gap(self.blueprint.optimizer_facts.params, loaded, lacking)
            self._resumed = False
        for lane, param in self._in_order(new):
            self._create(lane, param, {})

    def _in_order(self, places: list[tuple[Lane, int]]) -> list[tuple[Lane, int]]:
        """Sorts them as the optimizer lists its parameters, so that its state dict gets the stock order."""
        order = {id(member.param): number for number, member in enumerate(self.blueprint.members if places else ())}
        return sorted(places, key=lambda place: order[id(place[0].settings.params[place[1]])])

    def _create(self, lane: Lane, param: int, saved: dict[str, Tensor | np.ndarray]) -> None:
        lane.state.create(param, lane.weights.column, saved)
        self.state.enter(lane, param)


def _own(param: Tensor, slot: Slot, saved: Tensor | np.ndarray) -> Tensor | np.ndarray:
    """This rank's part of a saved slot."""
    if slot.shape == tuple(param.shape) and slot.width:
        return meshes.own_part(param, saved)
    return local(saved) if isinstance(saved, Tensor) else saved
