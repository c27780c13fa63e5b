"""Runs the optimizer's own operator on a bucket that is on the device."""

from collections.abc import Mapping

import numpy as np
import paddle

from trainer_plugins.compat.paddle import devices, grads, optimizers, tensors
from trainer_plugins.compat.paddle.slots import Slot, StateTables
from trainer_plugins.compat.paddle.tensors import Tensor, shaped
from trainer_plugins.memory.columns import Column
from trainer_plugins.planning.layout import Bucket, Span
from trainer_plugins.updates.lane import Lane
from trainer_plugins.updates.settings import Scales


class Operator:
    """One step. An elementwise operator runs once on each run of parameters that it treats alike."""

    def __init__(self, lane: Lane, active: np.ndarray, scales: Scales) -> None:
        self._lane, self._active, self._scales = lane, active, scales
        self._optimizer, self._tables = lane.settings.optimizer, StateTables(lane.settings.optimizer)
        traits = np.column_stack([lane.settings.kinds(), *scales, *lane.state.powers.values()])
        changes = np.concatenate([[False], (traits[1:] != traits[:-1]).any(axis=1)])
        self._kinds = np.where(active, changes.cumsum(), -1)
        self._ratios = lane.settings.ratios()
        self._done: list[tuple[int, Tensor]] = []
        optimizers.begin_operators(self._optimizer)

    def __call__(self, bucket: Bucket, weights: Column, gradients: Column, state: Mapping[str, Column]) -> None:
        lane = self._lane
        if lane.rule.elementwise:
            joined = gradients.tensors is None and weights.tensors is None
            for run in bucket.runs(self._kinds, joined=joined):
                self._update_run(run, weights, gradients, state)
        else:
            with lane.weights.whole(bucket.whole.block):
                for param in bucket.members[self._active[bucket.members]]:
                    self._update_tensor(lane.layout.places[param], gradients, state)

    def finish(self) -> None:
        """Lets an optimizer that works on whole tensors end its step. For the others, the step advances the powers."""
        settings = self._lane.settings
        for number in np.unique(settings.group_of[[param for param, _ in self._done]]):
            pairs = [(settings.params[param], g) for param, g in self._done if settings.group_of[param] == number]
            optimizers.finish_operators(self._optimizer, settings.groups[number], pairs)

    def _update_run(self, run: Span, weights: Column, gradients: Column, state: Mapping[str, Column]) -> None:
        lane = self._lane
        # The operator advances the powers that it is given, and a parameter may span several calls: it gets copies.
        shown = [
            (slot, state[slot.name].view(run) if slot.width else self._power(slot, run.param))
            for slot in lane.state.slots[run.param]
        ]
        stand_in = optimizers.stand_in(weights.view(run), lane.settings.params[run.param])
        self._run(run.param, stand_in, gradients.view(run), shown)

    def _update_tensor(self, place: Span, gradients: Column, state: Mapping[str, Column]) -> None:
        lane, param = self._lane, self._lane.settings.params[place.param]
        shown = [
            (
                slot,
                shaped(state[slot.name].view(place), slot.shape) if slot.width else lane.state.small(place.param, slot),
            )
            for slot in lane.state.slots[place.param]
        ]
        gradient = (
            gradients.tensors[place.param]
            if gradients.tensors is not None
            else shaped(gradients.view(place), param.shape)
        )
        self._run(place.param, param, gradient, shown)
        # A window's memory must not outlive its bucket, and `_finish_update` only asks whether there is a gradient.
        is_lasting = gradients is lane.gradients.column and not gradients.is_paged
        self._done.append((place.param, gradient if is_lasting else param))

    def _power(self, slot: Slot, param: int) -> Tensor:
        value = self._lane.state.powers[slot.name][param : param + 1].copy()
        if slot.on_cpu and devices.reads_host_scalars():
            return tensors.from_array(value)
        return paddle.full([1], float(value[0]), slot.dtype)  # a copy to the device would make the host wait

    def _run(self, param: int, weights: Tensor, gradient: Tensor, shown: list[tuple[Slot, Tensor]]) -> None:
        lane = self._lane
        factor, low, high = (float(values[param]) for values in self._scales)
        if factor != 1:
            gradient = grads.scaled(gradient, factor)
        if (low, high) != (-np.inf, np.inf):
            gradient = paddle.clip(gradient, low, high)
        if tensors.dtype_name(gradient.dtype) != lane.gradients.expected.dtype:
            gradient = gradient.astype(lane.gradients.expected.dtype)
        group = lane.settings.groups[lane.settings.group_of[param]]
        with self._tables.showing(shown):
            optimizers.run_operator(self._optimizer, group, weights, gradient, float(self._ratios[param]))
