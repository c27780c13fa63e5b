"""The step itself: collect, clip, update."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer_plugins.compat import scalers
from trainer_plugins.compat.slots import Tables
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.step import checks, norms
from trainer_plugins.step.clipping import Clipper
from trainer_plugins.step.plan import LanePlan, Plan
from trainer_plugins.storage.flat_gradients import FlatGradients
from trainer_plugins.storage.flat_weights import FlatWeights
from trainer_plugins.storage.gradients import SPARSE, Gradients
from trainer_plugins.storage.link import Link
from trainer_plugins.storage.state import State
from trainer_plugins.storage.stores import MemoryStore
from trainer_plugins.storage.weights import Weights
from trainer_plugins.updates.device import DeviceUpdate
from trainer_plugins.updates.host import HostUpdate
from trainer_plugins.updates.lane import Lane


class Step:
    """Carries out a plan. Building it moves whatever state the optimizer has into the lanes."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.link, self._tables = plan, Link(plan.options.bucket_bytes), Tables(plan.optimizer)
        self._tables.move(self.link.to_host, self._keys())  # frees the device before anything is allocated on it
        self.lanes = [self._lane(lane) for lane in plan.lanes]
        self._updates: list[HostUpdate | DeviceUpdate] = [
            (HostUpdate if planned.on_host else DeviceUpdate)(lane, self.link)
            for planned, lane in zip(plan.lanes, self.lanes, strict=True)
        ]
        self._clipper = Clipper(plan.optimizer, plan.groups, self.lanes, self.link)
        self.load_state()

    def __call__(self) -> None:
        try:
            present = self._collect()
            self._create_state(present)
            scales = self._clipper.scales_for(present)
            if scales is None:  # overflow: the scaler backs off and no state moves
                return
            ready = self.link.mark() if self.plan.options.offload else None
            for lane, update, active, scale in zip(self.lanes, self._updates, present, scales, strict=True):
                if active.any():
                    update.apply(active, scale, ready)
                    lane.advance_powers(active)
        finally:
            self.link.drain()
            for lane in self.lanes:
                lane.gradients.end_step()

    def unscale(self, scale: Tensor) -> list[Tensor]:
        """The scaler's part of the step. Returns overflow flags, which are still on the device."""
        flags = []
        for lane, active in zip(self.lanes, self._collect(), strict=True):
            # The stock scaler does not see `main_grad`, so under `amp_master_grad` the clip alone shrinks it.
            # Some devices' kernels take a byte of scratch for each element of an operand, so those are kept short.
            if not lane.gradients.main and (found := norms.pieces(lane, active - 1, parts=4)):
                flags.append(scalers.unscale([gradient for _, gradient in found], scale))
        return flags

    def clear_gradients(self, set_to_zero: bool) -> None:
        for lane in self.lanes:
            lane.gradients.clear(set_to_zero)

    def release(self) -> None:
        """Leaves a plain model behind. The state stays where it is, in the optimizer's tables."""
        for lane in self.lanes:
            lane.gradients.release()
            lane.weights.release()

    def load_state(self) -> None:
        """Replaces the lanes' state by what the optimizer's tables hold, and leaves views of it in the tables."""
        self._resumed = self._tables.loaded
        saved = self._tables.remove(self._keys())
        for lane in self.lanes:
            lane.state.exists[:] = False
            for param, slots in enumerate(lane.state.slots):
                if any(slot.key in saved for slot in slots):
                    self._create(lane, param, saved)

    def _collect(self) -> list[np.ndarray]:
        for lane in self.lanes:
            lane.weights.check()
        return [lane.gradients.collect() for lane in self.lanes]

    def _create_state(self, present: Sequence[np.ndarray]) -> None:
        for lane, active in zip(self.lanes, present, strict=True):
            for param in np.flatnonzero(active & ~lane.state.exists):
                if self._resumed and lane.state.slots[param]:  # as the stock optimizer does
                    checks.refuse_missing_state(lane.settings.params[param].name)
                self._create(lane, int(param), {})
        self._resumed = False

    def _create(self, lane: Lane, param: int, saved: dict[str, Any]) -> None:
        lane.state.create(param, lane.weights.column, saved)
        self._tables.enter(lane.settings.params[param], lane.state.views(param))

    def _keys(self) -> set[str]:
        return {slot.key for lane in self.plan.lanes for member in lane.members for slot in member.slots}

    def _lane(self, plan: LanePlan) -> Lane:
        params, slots = plan.settings.params, [member.slots for member in plan.members]
        if self.plan.options.flatten and plan.traits.gradient != SPARSE:
            weights: Weights = FlatWeights(params, plan.layout, self.link)
            gradients: Gradients = FlatGradients(params, plan.traits.gradient, plan.layout, self.link)
        else:
            weights, gradients = Weights(params, self.link), Gradients(params, plan.traits.gradient, self.link)
        store = MemoryStore(plan.layout, [slot for slot in slots[0] if slot.width], self.link, plan.traits.offloaded)
        state = State(plan.layout, slots, list(plan.rule.powers), store, self.link)
        return Lane(plan.layout, plan.rule, plan.settings, state, weights, gradients)
