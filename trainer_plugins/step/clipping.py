"""Turns each group's clipping into a factor and bounds for each parameter, which the update then applies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer_plugins import dtypes
from trainer_plugins.compat import clips, optimizers, tensors
from trainer_plugins.compat.optimizers import Group, Optimizer
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.parallel.exchange import Exchange
from trainer_plugins.step import norms
from trainer_plugins.storage.columns import Separate
from trainer_plugins.storage.link import Link
from trainer_plugins.updates.lane import Lane
from trainer_plugins.updates.settings import Scales


class Clipper:
    def __init__(
        self, optimizer: Optimizer, groups: Sequence[Group], lanes: Sequence[Lane], exchange: Exchange, link: Link
    ) -> None:
        self._optimizer, self._groups, self._lanes, self._link = optimizer, groups, lanes, link
        self._exchange = exchange
        # Sums are numbered: one for each group, one for each parameter, one for gradients that are only searched
        # for an overflow, and the overflow itself.
        self._firsts = len(groups) + np.cumsum([0, *(len(lane.settings.params) for lane in lanes)])

    def scales_for(self, present: Sequence[np.ndarray]) -> list[Scales] | None:
        """Scales for each lane, or None after an overflow. A custom clip may take parameters out of `present`."""
        chosen = [optimizers.option(self._optimizer, group, "grad_clip") for group in self._groups]
        kinds, high, low = map(np.array, zip(*map(clips.describe, chosen), strict=True))
        for number in np.flatnonzero(kinds == clips.CUSTOM):
            self._call(chosen[number], number, present)
        applied = [self._applied(lane, active, kinds) for lane, active in zip(self._lanes, present, strict=True)]
        sums = [self._norm_numbers(index, kind) for index, kind in enumerate(applied)]
        flag = optimizers.take_overflow(self._optimizer)
        own = [
            (lane, np.where(active & (into < 0), self._firsts[-1], into) if lane.gradients.unchecked else into)
            for lane, active, into in zip(self._lanes, present, sums, strict=True)
            if self._exchange.counts(lane)
        ]
        totals = norms.measure(own, self._firsts[-1] + 2, flag, self._link)
        if flag is not None or any(into.max() >= 0 for into in sums):
            totals = self._exchange.total(totals)
        if flag is not None:
            optimizers.report_overflow(self._optimizer, bool(totals[-1]))
        if totals[-1]:
            return None
        lengths = np.sqrt(dtypes.rounded(totals, "float32"))  # the stock norm is fp32, and overflows with it
        scales = []
        for lane, kind, into in zip(self._lanes, applied, sums, strict=True):
            lane_high, lane_low = high[lane.settings.group_of], low[lane.settings.group_of]
            with np.errstate(invalid="ignore"):
                factor = np.where(into >= 0, lane_high / np.maximum(lengths[into], lane_high), 1.0)
            if lane.gradients.column.dtype in dtypes.HALF:  # stock multiplies by a factor of the gradient's type
                factor = dtypes.rounded(factor, lane.gradients.column.dtype)
            factor = factor * lane.gradients.factor
            clamped = kind == clips.VALUE
            scales.append(Scales(factor, np.where(clamped, lane_low, -np.inf), np.where(clamped, lane_high, np.inf)))
        return scales

    @staticmethod
    def _applied(lane: Lane, active: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        """The kind of clipping that each parameter gets."""
        kind = kinds[lane.settings.group_of]
        return kind if (kinds == clips.NONE).all() else np.where(active & lane.settings.clipped(), kind, clips.NONE)

    def _norm_numbers(self, index: int, kind: np.ndarray) -> np.ndarray:
        own = np.arange(self._firsts[index], self._firsts[index + 1])
        return np.where(
            kind == clips.GLOBAL_NORM, self._lanes[index].settings.group_of, np.where(kind == clips.NORM, own, -1)
        )

    def _call(self, clip: Any, number: int, present: Sequence[np.ndarray]) -> None:
        """Gives a custom clip the group's whole gradients in the stock order, and keeps what it returns."""
        held = {
            id(lane.settings.params[param]): (active, param, _whole_gradient(lane, param))
            for lane, active in zip(self._lanes, present, strict=True)
            for param in np.flatnonzero(active & (lane.settings.group_of == number))
        }
        pairs = [(param, held[id(param)][2]) for param in self._groups[number].params if id(param) in held]
        results = {id(param): gradient for param, gradient in clip(pairs)}
        for key, (active, param, gradient) in held.items():
            result = results.get(key)
            if result is None:
                active[param] = False
            elif result is not gradient and gradient.is_selected_rows():
                gradient.copy_(result, False)
            elif result is not gradient:
                tensors.copy(gradient, result.astype(gradient.dtype).contiguous(), self._link.limit, blocking=False)


def _whole_gradient(lane: Lane, param: int) -> Tensor:
    column = lane.gradients.column
    if isinstance(column, Separate):
        return column.tensors[param]
    return tensors.shaped(column.view(lane.layout.places[param]), lane.settings.params[param].shape)
