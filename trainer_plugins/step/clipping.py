"""Turns each group's clipping into a factor and bounds for each parameter, which the update then applies."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from trainer_plugins.access.late_clip import LateClip
from trainer_plugins.compat.paddle import clips, optimizers
from trainer_plugins.foundation import dtypes
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.exchange import Exchange
from trainer_plugins.planning.specs import SPARSE
from trainer_plugins.step import norms
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.step.custom_clip import CustomClip
from trainer_plugins.step.norms import NO_SUM, Totals
from trainer_plugins.updates.lane import Lane
from trainer_plugins.updates.settings import Scales


class Clipper:
    """Sums of squares are numbered: one for each group, one for each parameter, and one that is only searched."""

    def __init__(self, blueprint: Blueprint, lanes: Sequence[Lane], exchange: Exchange, link: Link) -> None:
        self._blueprint, self._lanes, self._exchange, self._link = blueprint, lanes, exchange, link
        self._custom = CustomClip(lanes, blueprint.parallel.ranks if blueprint.parallel else None, link)
        self.global_norm: float | None = None  # of the latest step, before clipping
        self.is_in_plain_loop = True
        self.late: dict[Lane, LateClip] = {}  # see Note [A clip that is put off]
        self._on_host = {lane for lane, plan in zip(lanes, blueprint.plan.lanes, strict=True) if plan.host_update}
        sizes = [len(lane.settings.params) for lane in lanes]
        *firsts, self._searched_sum = accumulate(sizes, initial=len(blueprint.groups))
        self._own_sums = [first + np.arange(size) for first, size in zip(firsts, sizes, strict=True)]

    def scales_for(self, present: Sequence[np.ndarray]) -> list[Scales] | None:
        """Scales for each lane, or None after an overflow. A custom clip may take parameters out of `present`."""
        chosen = self._blueprint.clips()
        kinds, high, low = map(np.array, zip(*map(clips.describe, chosen), strict=True))
        applied = [self._applied(lane, active, kinds) for lane, active in zip(self._lanes, present, strict=True)]
        sums = [self._sum_numbers(index, kind) for index, kind in enumerate(applied)]
        totals = self._measure(present, sums)
        for number in np.flatnonzero(kinds == clips.CUSTOM):  # only now, since it may hide an overflow
            self._custom(chosen[number], int(number), self._blueprint.groups[number], present)
        if totals.overflow:
            self.global_norm = None
            return None
        lengths = np.sqrt(dtypes.rounded(totals.squares, "float32"))  # the stock norm is fp32, and overflows with it
        groups = np.flatnonzero(kinds == clips.GLOBAL_NORM)
        self.global_norm = float(np.linalg.norm(lengths[groups])) if len(groups) else None
        scales = []
        for lane, kind, into in zip(self._lanes, applied, sums, strict=True):
            lane_high, lane_low = high[lane.settings.group_of], low[lane.settings.group_of]
            with np.errstate(invalid="ignore"):
                factor = np.where(into != NO_SUM, lane_high / np.maximum(lengths[into], lane_high), 1.0)
            if lane.gradients.column.dtype in dtypes.HALF:  # stock multiplies by a factor of the gradient's type
                factor = dtypes.rounded(factor, lane.gradients.column.dtype)
            factor = self._show(lane, kind, factor)
            factor = np.where(kinds[lane.settings.group_of] == clips.CUSTOM, 1.0, factor * lane.gradients.scale.factor)
            clamped = kind == clips.VALUE
            scales.append(Scales(factor, np.where(clamped, lane_low, -np.inf), np.where(clamped, lane_high, np.inf)))
        return scales

    def release(self) -> None:
        while self.late:
            self.late.popitem()[1].release()

    def _show(self, lane: Lane, kind: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """The stock global clip works in place, which other code can see. Returns what is left to the update."""
        in_place = np.where(kind == clips.GLOBAL_NORM, factor, 1.0)
        if (in_place == 1).all():
            return factor
        # A trainer clears the gradients next. On the CPU, one more pass over them would slow every loop's step.
        everywhere = self.is_in_plain_loop and (self._link.remote or self._blueprint.parallel is not None)
        is_staged = lane.gradients.column.on_host and self._link.remote
        by_update = lane not in self._on_host and not is_staged
        done = lane.gradients.show_clip(in_place, everywhere=everywhere, by_update=by_update)
        is_shown = everywhere or by_update or lane.gradients.taken or lane.gradients.expected.form == SPARSE
        if self.is_in_plain_loop and not is_shown:
            self.late[lane] = self.late.get(lane) or LateClip(lane.settings.params)
            self.late[lane].put_off(np.where(done, 1.0, in_place))
        return np.where(done, 1.0, factor)

    def _measure(self, present: Sequence[np.ndarray], sums: Sequence[np.ndarray]) -> Totals:
        """Over all ranks. It also tells the loss scaler of an overflow."""
        optimizer, own = self._blueprint.optimizer, []
        for lane, active, into in zip(self._lanes, present, sums, strict=True):
            if self._exchange.counts(lane):
                searched = active & (into == NO_SUM) & lane.gradients.scale.unchecked
                own.append((lane, np.where(searched, self._searched_sum, into)))
        flag = optimizers.take_overflow(optimizer)
        totals = norms.measure(own, self._searched_sum + 1, flag, self._link)
        if any(lane.gradients.scale.overflowed for lane in self._lanes):
            totals = totals._replace(overflow=True)
        if flag is not None or any(into.max() != NO_SUM for into in sums):
            totals = Totals(*self._exchange.total(*totals))
        if flag is not None:
            optimizers.report_overflow(optimizer, totals.overflow)
        return totals

    @staticmethod
    def _applied(lane: Lane, active: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        """The kind of clipping that each parameter gets."""
        kind = kinds[lane.settings.group_of]
        return kind if (kinds == clips.NONE).all() else np.where(active & lane.settings.clipped(), kind, clips.NONE)

    def _sum_numbers(self, index: int, kind: np.ndarray) -> np.ndarray:
        own = np.where(kind == clips.NORM, self._own_sums[index], NO_SUM)
        return np.where(kind == clips.GLOBAL_NORM, self._lanes[index].settings.group_of, own)
