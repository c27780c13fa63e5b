"""From the timeline of a step to what limits the job, and to what a change would gain."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from trainer_plugins.planning.durations import Speeds
from trainer_plugins.planning.remedies import Remedy
from trainer_plugins.planning.timeline import BACKWARD, FORWARD, PHASES, STATE, STEP, WEIGHTS, Row, Timeline

# Note [Estimating a change]
# Within a phase, the passes, the two directions of the link, the host's kernels and the disk work side by side. The
# phase lasts as long as the busiest of them, and some more where they wait for each other. That rest is taken to grow
# and shrink with the work of the others. Say an update lasts 10 s, with the disk busy for 9 and the kernels for 4.
# With a third of the disk's work the kernels are the busiest, and it lasts 4 + (10 - 9) * 3 / 4 = 4.75 s.

BUSY = 0.8  # from this share on, the card is the limit
WORTH_IT = 1.05
SHORTEST_SECONDS = 0.05  # the card is looked at every millisecond
MOST_UNSEEN = 0.2
_MOMENTS = 50_000
_PASSES = (FORWARD, BACKWARD)
_NO_CHANGE = Remedy(words="", flags={})
_BESIDE = (Row.UPLOADS, Row.DOWNLOADS, Row.UPDATE, Row.DISK)


class Cause(Enum):
    CARD = "the card"
    LINK = "the link"
    UPDATE = "the host's update"
    DISK = "the disk"
    PYTHON = "Python"


_CAUSES = dict(zip(_BESIDE, (Cause.LINK, Cause.LINK, Cause.UPDATE, Cause.DISK), strict=True))


class Verdict(NamedTuple):
    seconds: float
    cause: Cause
    busy: float  # the share of the step in which the card runs kernels
    remedy: Remedy | None  # None if none is worth it
    gain: float  # by what it would multiply the samples a second


class Unclear(Exception):
    """The timeline does not show what limits the job. The message completes "because"."""


def judge(timeline: Timeline, remedies: Sequence[Remedy]) -> Verdict:
    if timeline.seconds < SHORTEST_SECONDS:
        raise Unclear(f"a step lasts only {1000 * timeline.seconds:.0f} ms")
    moments = _Moments(timeline)
    if (unseen := moments.during(Row.UNSEEN).mean()) > MOST_UNSEEN:
        raise Unclear(f"the card could not be watched for {unseen:.0%} of the step")
    best, gain = None, 1.0
    for remedy in remedies:
        found = remedy.samples / sum(moments.share_after(remedy, phase) for phase in PHASES)
        if found >= WORTH_IT and round(found, 2) > round(gain, 2):
            best, gain = remedy, found
    busy = float(moments.card.mean())
    return Verdict(timeline.seconds, Cause.CARD if busy >= BUSY else moments.cause_of_idling(), busy, best, gain)


def words(verdict: Verdict) -> str:
    advice = f"No change of flags that was estimated would gain {WORTH_IT - 1:.0%}."
    if verdict.remedy:
        advice = f"For about {verdict.gain:.2f} times the samples a second: {verdict.remedy.words}."
    return (
        f"The limit is {verdict.cause.value}. The card is busy for {verdict.busy:.0%} of a step of "
        f"{verdict.seconds:.2f} s. {advice}"
    )


class _Moments:
    """The timeline at evenly spread moments. Its figures are shares of the step."""

    def __init__(self, timeline: Timeline) -> None:
        times = (np.arange(_MOMENTS) + 0.5) * timeline.seconds / _MOMENTS
        self._masks: dict[Row, dict[str, np.ndarray]] = {row: {} for row in Row}
        for row, masks in self._masks.items():
            for span in timeline.row(row):
                if span.name not in masks:
                    masks[span.name] = np.zeros(_MOMENTS, bool)
                masks[span.name][slice(*np.searchsorted(times, (span.start, span.end)))] = True
        self.card = self.during(Row.COMPUTE)
        # While the card has kernels queued, Python may as well be waiting for them inside Paddle. So this is an upper
        # bound where the card works, and leaves out the time in which that waits for a copy.
        self._python = ~(self.during(Row.PYTHON_WAITS) | self.during(Row.CARD_WAITS))

    def during(self, row: Row, name: str | None = None) -> np.ndarray:
        masks = [mask for own, mask in self._masks[row].items() if name in (None, own)]
        return np.any([np.zeros(_MOMENTS, bool), *masks], axis=0)

    def cause_of_idling(self) -> Cause:
        """Where Python is not the cause, the idle time of a phase goes to whatever is busiest during it."""
        shares = dict.fromkeys(Cause, 0.0)
        shares[Cause.PYTHON] = (~self.card & self._python).mean()
        for phase in PHASES:
            idle = self.during(Row.PHASE, phase) & ~self.card & ~self._python
            loads = {row: (self.during(row) & idle).sum() for row in _BESIDE}
            busiest = max(loads, key=loads.__getitem__)
            shares[_CAUSES[busiest] if loads[busiest] else Cause.PYTHON] += idle.mean()
        return max(shares, key=shares.__getitem__)

    def share_after(self, remedy: Remedy, phase: str) -> float:
        """See Note [Estimating a change]."""
        inside = self.during(Row.PHASE, phase)
        before, after = self._loads(_NO_CHANGE, phase), self._loads(remedy, phase)
        others, new_others = (sum(loads) - max(loads) for loads in (before, after))
        rest = inside.mean() - max(before)
        explained = min(rest, others)  # the remainder stays as it is
        found = max(after) + (rest - explained) + (explained * new_others / others if explained > 0 else 0)
        return float(found * (remedy.passes if phase in _PASSES else 1))

    def _loads(self, remedy: Remedy, phase: str) -> list[float]:
        """Of the passes, and of each row that works beside them."""
        inside = self.during(Row.PHASE, phase)
        card, python = (self.card & inside).mean(), (self._python & inside).mean()
        if remedy.drops_recompute and phase == BACKWARD:
            # The forward pass is what is repeated, and it is at most half of such a backward pass.
            forward = self.during(Row.PHASE, FORWARD)
            card -= min(card / 2, (self.card & forward).mean())
            python -= min(python / 2, (self._python & forward).mean())
        if remedy.updates_on_card:  # whose memory is taken to be as many times faster than the host's as is typical
            card += (self.during(Row.UPDATE, STATE) & inside).mean() * Speeds.host / Speeds.device
            python *= phase != STEP  # there it has gone to buckets and their copies
        if phase in _PASSES:
            card = card * remedy.tokens + remedy.expanding * (self.during(Row.UPLOADS, WEIGHTS) & inside).mean()
        beside = []
        for row in _BESIDE:
            own = self.during(Row.PYTHON_WAITS, row.value)  # what Python's own thread does cannot overlap Python
            python += self._load(remedy, row, inside & own)
            beside.append(self._load(remedy, row, inside & ~own))
        return [max(card, python), *beside]

    def _load(self, remedy: Remedy, row: Row, moments: np.ndarray) -> float:
        usual = remedy.factors.get((row, None), 1)
        return sum(
            (mask & moments).mean() * remedy.factors.get((row, name), usual) for name, mask in self._masks[row].items()
        )
