"""The step itself: collect, reduce, clip, update, publish."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from trainer_plugins.compat import meshes, optimizers, scalers
from trainer_plugins.compat.slots import Slot, StateTables
from trainer_plugins.compat.tensors import Tensor, local
from trainer_plugins.memory.link import Link
from trainer_plugins.step import norms, saved_state
from trainer_plugins.step.assembly import Assembly
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.step.clipping import Clipper
from trainer_plugins.updates.lane import Lane


class Step:
    """Carries out a blueprint. Building it moves whatever state the optimizer has into the lanes."""

    def __init__(self, blueprint: Blueprint, link: Link, *, trusts_state: bool) -> None:
        """With `trusts_state`, loaded state is known to come with weights that fit the model."""
        self.blueprint, self.link, self._trusts_state = blueprint, link, trusts_state
        self._tables = StateTables(blueprint.optimizer)
        self._tables.move(link.to_host, blueprint.keys)  # frees the device before anything is allocated on it
        self.assembly = Assembly(blueprint, link)
        self.lanes, self.exchange = self.assembly.lanes, self.assembly.exchange
        self._clipper = Clipper(blueprint, self.lanes, self.exchange, link)
        self._reduced: list[np.ndarray] | None = None
        self._showing = False
        self.load_state()

    def __call__(self) -> None:
        try:
            with self.link.meter.stepping():
                self._run()
        finally:
            self._reduced = None
            self.link.drain()
            for lane in self.lanes:
                lane.gradients.end_step()

    def _run(self) -> None:
        present = self._gradients()
        scales = self._clipper.scales_for(present)
        self._create_state(present)  # as stock does: after the clip, and even on an overflow
        if scales is None:  # overflow: the scaler backs off and no state moves
            return
        ready = self.link.mark() if self.blueprint.placement.offload else None
        for lane, update, active, scale in zip(self.lanes, self.assembly.updates, present, scales, strict=True):
            if active.any():
                update.apply(active, scale, ready)
                lane.advance_powers(active)
        self.exchange.publish(present)

    def unscale(self, scale: Tensor, *, only_taken: bool = False) -> list[Tensor]:
        """The scaler's part of the step. Returns overflow flags, which are still on the device."""
        flags = []
        for lane, active in zip(self.lanes, self._gradients(), strict=True):
            # The stock scaler does not see `main_grad`, so under `amp_master_grad` the clip alone shrinks it.
            if lane.traits.main_grad or (only_taken and not lane.gradients.taken):
                continue
            if lane.gradients.column.on_host:  # the norm's pass finds an overflow, and the update's pass unscales
                lane.gradients.scale.unscale(float(scale))
                continue
            # Some devices' kernels take a byte of scratch for each element of an operand, so those are kept short.
            if found := norms.pieces(lane, np.where(active, 0, norms.NO_SUM), parts=4):
                flags.append(scalers.unscale([gradient for _, gradient in found], scale))
        return flags

    def divide_taken(self, divisor: int) -> None:
        """The trainer has divided the gradients that it can see."""
        for lane in self.lanes:
            if lane.gradients.taken:
                lane.gradients.scale.divide(divisor)

    def clear_gradients(self, *, set_to_zero: bool) -> None:
        self._reduced = None
        for lane in self.lanes:
            lane.gradients.clear(set_to_zero=set_to_zero)

    def release(self) -> None:
        """Leaves a plain model behind. The state stays where it is."""
        self.assembly.release()

    def load_state(self) -> None:
        """Replaces the lanes' state by what the optimizer's tables hold, and leaves views of it in the tables."""
        self._resumed = self._tables.loaded and not self._trusts_state
        saved = self._tables.remove(self.blueprint.keys)
        for lane in self.lanes:
            lane.state.exists[:] = False
            for param, slots in enumerate(lane.state.slots):
                if found := [slot for slot in slots if slot.key in saved]:
                    tensor = lane.settings.params[param]
                    self._create(lane, param, {s.key: _own(tensor, s, saved.pop(s.key)) for s in found})

    def gather_state(self) -> set[str]:
        """Enters the whole of any sharded state in the optimizer's tables, in host memory, and returns its keys."""
        if self._showing:
            return set()
        state = self.exchange.whole_state()
        for param, views in state:
            self._tables.enter(param, views)
        return {slot.key for _, views in state for slot, _ in views}

    @contextmanager
    def showing_state(self) -> Iterator[None]:
        """For a while, the optimizer's tables are those of a stock optimizer."""
        keys, before = self.gather_state(), self._showing
        self._showing = True
        try:
            yield
        finally:
            self._showing = before
            self._tables.remove(keys)

    def _gradients(self) -> list[np.ndarray]:
        """Which parameters have a gradient. The scaler may have asked already, and they are reduced only once."""
        if self._reduced is not None:
            return self._reduced
        for lane in self.lanes:
            lane.gradients.flush()
        self.exchange.meet()
        if self.assembly.residency:
            self.assembly.residency.end_step()
        for lane in self.lanes:
            lane.weights.check()
        present = self.exchange.reduce([lane.gradients.collect() for lane in self.lanes])
        self._reduced = present if self.blueprint.parallel else None
        return present

    def _create_state(self, present: Sequence[np.ndarray]) -> None:
        new = [
            (lane, int(p))
            for lane, on in zip(self.lanes, present, strict=True)
            for p in np.flatnonzero(on & ~lane.state.exists)
        ]
        if self._resumed:
            loaded = [lane.settings.params[p] for lane in self.lanes for p in np.flatnonzero(lane.state.exists)]
            lacking = [lane.settings.params[p] for lane, p in new if lane.state.slots[p]]
            saved_state.check_no_gap(optimizers.parameters(self.blueprint.optimizer), loaded, lacking)
            self._resumed = False
        for lane, param in new:
            self._create(lane, param, {})

    def _create(self, lane: Lane, param: int, saved: dict[str, Tensor | np.ndarray]) -> None:
        lane.state.create(param, lane.weights.column, saved)
        self._tables.enter(lane.settings.params[param], lane.state.views(param))


def _own(param: Tensor, slot: Slot, saved: Tensor | np.ndarray) -> Tensor | np.ndarray:
    """This rank's part of a saved slot."""
    if slot.shape == tuple(param.shape) and slot.width:
        return meshes.own_part(param, saved)
    return local(saved) if isinstance(saved, Tensor) else saved
