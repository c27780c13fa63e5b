"""Turns each group's clipping into a factor and bounds for each parameter, which the update then applies."""

from collections.abc import Sequence

import numpy as np

from trainer_plugins import dtypes
from trainer_plugins.compat import clips, optimizers
from trainer_plugins.parallel.exchange import Exchange
from trainer_plugins.step import norms
from trainer_plugins.step.custom_clip import CustomClip
from trainer_plugins.step.plan import Plan
from trainer_plugins.storage.link import Link
from trainer_plugins.updates.lane import Lane
from trainer_plugins.updates.settings import Scales


class Clipper:
    def __init__(self, plan: Plan, lanes: Sequence[Lane], exchange: Exchange, link: Link) -> None:
        self._optimizer, self._groups, self._lanes, self._link = plan.optimizer, plan.groups, lanes, link
        self._exchange = exchange
        self._custom = CustomClip(lanes, plan.options.parallel.ranks if plan.options.parallel else None, link)
        # Sums are numbered: one for each group, one for each parameter, one for gradients that are only searched
        # for an overflow, and the overflow itself.
        self._firsts = len(plan.groups) + np.cumsum([0, *(len(lane.settings.params) for lane in lanes)])

    def scales_for(self, present: Sequence[np.ndarray]) -> list[Scales] | None:
        """Scales for each lane, or None after an overflow. A custom clip may take parameters out of `present`."""
        chosen = [optimizers.option(self._optimizer, group, "grad_clip") for group in self._groups]
        kinds, high, low = map(np.array, zip(*map(clips.describe, chosen), strict=True))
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
        for number in np.flatnonzero(kinds == clips.CUSTOM):  # only now, since it may hide an overflow
            self._custom(chosen[number], int(number), self._groups[number], present)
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
            factor = np.where(kinds[lane.settings.group_of] == clips.CUSTOM, 1.0, factor * lane.gradients.factor)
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
