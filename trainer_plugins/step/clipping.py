"""Unscaling and clipping, as a factor and two bounds for each parameter, which the update then applies.

Note [Clipping inside the update]
Paddle's clips rewrite every gradient, and the loss scaler does so before them. Each is a pass over memory. But all that
they do to one parameter's gradient is `clamp(gradient * factor, low, high)`, and the update can do that as it reads the
gradient. So a step:
1. adds up the squares of the gradients that are clipped by a norm, where they are, and then over the ranks;
2. calls any clip of the user's own making, which does rewrite its gradients (`custom_clip.py`);
3. stops here if it has met an overflow;
4. turns each norm into a factor, `limit / max(norm, limit)`, and multiplies it by what the scaler has put off;
5. applies that factor at once to a gradient that other code can see, since the stock global clip works in place.
The update multiplies only what 5 has not. For a gradient that is used after the step: Note [A clip that is put off].

Note [Numbered sums]
All sums of squares are entries of one vector, so that the device is waited for once and the ranks exchange once. With
2 groups and 5 parameters it has 8 entries:
    0, 1      one for each group, which `ClipGradByGlobalNorm` clips as a whole
    2 to 6    one for each parameter, lane by lane, which `ClipGradByNorm` clips alone
    7         no clip's: gradients that the scaler has not searched for an overflow are summed here, to find one
A parameter enters one of them at most. NO_SUM, for none, is -1, and as an index it finds the last entry's factor of 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from trainer_plugins.access.late_clip import LateClip
from trainer_plugins.compat.paddle import clips, optimizers
from trainer_plugins.compat.paddle.clips import Clip
from trainer_plugins.foundation import dtypes
from trainer_plugins.foundation.memo import Memo
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.exchange import Exchange
from trainer_plugins.planning.specs import SPARSE
from trainer_plugins.step import norms
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.step.custom_clip import CustomClip
from trainer_plugins.step.norms import NO_SUM, Summands, Totals
from trainer_plugins.updates.lane import Lane
from trainer_plugins.updates.settings import Scales


@dataclass(frozen=True, kw_only=True)
class _LaneClips:
    """What the groups' clips mean for each parameter of one lane. A mask is None where it would hold for none."""

    lane: Lane
    sums: np.ndarray | None  # the number of the sum whose norm clips it, or NO_SUM
    summands: Summands | None  # what this rank adds to the sums
    is_global: np.ndarray | None  # whether its group's norm clips it
    is_custom: np.ndarray | None  # whether its group has a clip of the user's own making
    low: np.ndarray
    high: np.ndarray


class Clipper:
    """See Note [Clipping inside the update]."""

    def __init__(self, blueprint: Blueprint, lanes: Sequence[Lane], exchange: Exchange, link: Link) -> None:
        self._blueprint, self._lanes, self._exchange, self._link = blueprint, lanes, exchange, link
        self._custom = CustomClip(lanes, blueprint.parallel.ranks if blueprint.parallel else None, link)
        self.global_norm: float | None = None  # of the latest step, before clipping
        self.is_in_plain_loop = True
        self.late: dict[Lane, LateClip] = {}  # see Note [A clip that is put off]
        self._on_host = {lane for lane, plan in zip(lanes, blueprint.plan.lanes, strict=True) if plan.host_update}
        sizes = [len(lane.settings.params) for lane in lanes]
        *firsts, self._searched_sum = accumulate(sizes, initial=len(blueprint.groups))  # see Note [Numbered sums]
        self._first_own_sum = dict(zip(lanes, firsts, strict=True))
        self._memo = Memo()

    def scales_for(self, present: Sequence[np.ndarray]) -> list[Scales] | None:
        """Scales for each lane, or None after an overflow. A custom clip may take parameters out of `present`."""
        chosen = self._blueprint.clips()
        described = list(map(clips.describe, chosen))
        lanes = [self._clips_of(lane, active, described) for lane, active in zip(self._lanes, present, strict=True)]
        totals = self._measure(lanes)
        for number, clip in enumerate(described):
            if clip.kind == clips.CUSTOM:  # only now, since it may hide an overflow
                self._custom(chosen[number], number, self._blueprint.groups[number], present)
        self.global_norm = None
        if totals and totals.overflow:
            return None
        factors = self._factors(totals.squares, described) if totals else None
        if totals is None and any(clip.kind == clips.GLOBAL_NORM for clip in described):
            self.global_norm = 0.0  # of no gradients
        return [Scales(self._factor_of(one, factors), one.low, one.high) for one in lanes]

    def release(self) -> None:
        while self.late:
            self.late.popitem()[1].release()

    def _clips_of(self, lane: Lane, active: np.ndarray, described: list[Clip]) -> _LaneClips:
        """See Note [Steps that repeat]."""
        is_clipping = any(clip.kind != clips.NONE for clip in described)
        clipped = lane.settings.clipped() if is_clipping else active
        inputs = described, active.tobytes(), clipped.tobytes(), lane.gradients.scale.unchecked
        return self._memo.get(lane, inputs, lambda: self._derive(lane, active, clipped, described))

    def _derive(self, lane: Lane, active: np.ndarray, clipped: np.ndarray, described: list[Clip]) -> _LaneClips:
        group_of = lane.settings.group_of
        of_group, high, low = (np.array(field)[group_of] for field in zip(*described, strict=True))
        kind = np.where(active & clipped, of_group, clips.NONE)
        own_sums = self._first_own_sum[lane] + np.arange(len(kind))
        sums = np.where(kind == clips.GLOBAL_NORM, group_of, np.where(kind == clips.NORM, own_sums, NO_SUM))
        measured = np.where(active & (sums == NO_SUM) & lane.gradients.scale.unchecked, self._searched_sum, sums)
        return _LaneClips(
            lane=lane,
            sums=sums if sums.max() != NO_SUM else None,
            summands=Summands(lane, measured) if measured.max() != NO_SUM and self._exchange.counts(lane) else None,
            is_global=_unless_empty(kind == clips.GLOBAL_NORM),
            is_custom=_unless_empty(of_group == clips.CUSTOM),
            low=np.where(kind == clips.VALUE, low, -np.inf),
            high=np.where(kind == clips.VALUE, high, np.inf),
        )

    def _measure(self, lanes: Sequence[_LaneClips]) -> Totals | None:
        """The sums over all ranks, or None if there is nothing to find out. It also tells the scaler of an overflow."""
        optimizer = self._blueprint.optimizer
        flag, summands = optimizers.take_overflow(optimizer), [one.summands for one in lanes if one.summands]
        is_shared = flag is not None or any(one.sums is not None for one in lanes)  # the same on all ranks
        has_overflowed = any(lane.gradients.scale.overflowed for lane in self._lanes)
        if not (is_shared or summands or has_overflowed):
            return None
        squares, overflow = norms.measure(summands, self._searched_sum + 1, flag, self._link)
        totals = Totals(squares, overflow or has_overflowed)
        if is_shared:
            totals = Totals(*self._exchange.total(*totals))
        if flag is not None:
            optimizers.report_overflow(optimizer, totals.overflow)
        return totals

    def _factors(self, squares: np.ndarray, described: list[Clip]) -> np.ndarray:
        """The factor of each numbered sum. It also sets `global_norm`."""
        limits = self._memo.get("limits", described, lambda: self._limits(described))
        with np.errstate(over="ignore", invalid="ignore"):
            lengths = np.sqrt(squares.astype(np.float32), dtype=float)  # the stock norm is fp32, and overflows with it
            factors = limits / np.maximum(lengths, limits)
        factors[NO_SUM] = 1.0
        if of_groups := [lengths.item(n) for n, clip in enumerate(described) if clip.kind == clips.GLOBAL_NORM]:
            self.global_norm = math.sqrt(sum(length * length for length in of_groups))
        return factors

    def _limits(self, described: list[Clip]) -> np.ndarray:
        """The largest norm that each numbered sum may have."""
        of_groups = np.array([clip.high for clip in described])
        return np.concatenate([of_groups, *(of_groups[lane.settings.group_of] for lane in self._lanes), [1.0]])

    def _factor_of(self, one: _LaneClips, factors: np.ndarray | None) -> np.ndarray:
        """What the update has to multiply each gradient of a lane by."""
        gradients, factor = one.lane.gradients, one.lane.settings.ones
        if factors is not None and one.sums is not None:
            factor = factors[one.sums]
            if gradients.column.dtype in dtypes.HALF:  # stock multiplies by a factor of the gradient's type
                factor = dtypes.rounded(factor, gradients.column.dtype)
        if one.is_global is not None:
            factor[self._clip_visible(one.lane, np.where(one.is_global, factor, 1.0))] = 1.0
        if gradients.scale.factor != 1:
            factor = factor * gradients.scale.factor
        return factor if one.is_custom is None else np.where(one.is_custom, 1.0, factor)

    def _clip_visible(self, lane: Lane, factor: np.ndarray) -> np.ndarray:
        """Multiplies in place the gradients that other code can see, and returns the mask of those."""
        if not (shrinks := factor != 1).any():
            return shrinks
        # A trainer clears the gradients next. On the CPU, one more pass over them would slow every loop's step.
        everywhere = self.is_in_plain_loop and (self._link.remote or self._blueprint.parallel is not None)
        is_staged = lane.gradients.column.on_host and self._link.remote
        by_update = lane not in self._on_host and not is_staged
        done = lane.gradients.show_clip(factor, everywhere=everywhere, by_update=by_update)
        is_shown = everywhere or by_update or lane.gradients.taken or lane.gradients.expected.form == SPARSE
        if self.is_in_plain_loop and not is_shown:
            self.late[lane] = self.late.get(lane) or LateClip(lane.settings.params)
            self.late[lane].put_off(np.where(done, 1.0, factor))
        return done


def _unless_empty(mask: np.ndarray) -> np.ndarray | None:
    return mask if mask.any() else None
