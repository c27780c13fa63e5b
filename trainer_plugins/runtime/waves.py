"""Runs several micro-batches side by side, so that a group comes to the device once for all of them.

Note [Waves]
Each micro-batch runs its own, unchanged code, forward and backward, in a greenlet: a *strand*. One runs at a time. It
goes on until it needs a group that is not on the device, and then waits. When all wait, a *wave* begins: the groups of
the strand that is least far along stay on the device until the next wave, and every strand that waits for them runs.
With three micro-batches and two layers, the order is

    forward   layer 1: 0 1 2 | layer 2: 0 1 2 | output layer, loss and their backward pass: 0 1 2
    backward  layer 2: 0 1 2 | layer 1: 0 1 2

So the logits, and what a layer recomputes, exist for one micro-batch at a time. One `backward` of all the losses would
have them all at once, and add their gradients in half precision.

What a pass keeps in variables of the thread or of a model has to be each strand's own. A `SetAside` takes one such
thing away when a strand stops, and leaves it as it is outside any pass.
"""

import math
from collections.abc import Callable, Sequence, Sized
from contextvars import ContextVar, copy_context
from typing import NamedTuple, Protocol

from greenlet import getcurrent, greenlet

from trainer_plugins.groups.group import Group
from trainer_plugins.runtime.fetcher import Fetcher

SetAside = Callable[[], Callable[[], object]]  # what it returns puts the thing back


class Place(NamedTuple):
    """Of a layer in its model, by numbers that follow the order of definition."""

    block: int  # the outermost repeated block that it lies in, or else the layer itself
    layer: int
    part: int = 0  # of a stack, the expert; of an expert, the matrix


class Stop(NamedTuple):
    """A pass is about to use some groups."""

    groups: list[Group]
    fetcher: Fetcher
    place: Place
    is_backward: bool  # whether a backward pass is running, which may be recomputing the layer
    is_recomputing: bool = False
    readers: Sized = ()  # of a saved expert: the nodes of all micro-batches that have yet to read it


class Conductor(Protocol):
    def arrive(self, stop: Stop) -> None:
        """It may let other micro-batches run before it returns."""

    def allow_for(self, size: int) -> None:
        """Another micro-batch of this shape may take so many more bytes at its peak."""
        return


conductor: ContextVar[Conductor | None] = ContextVar("conductor", default=None)  # of the running micro-batch


def is_in_strand() -> bool:
    return isinstance(conductor.get(), Strand)


def allow_for(size: int) -> None:
    if own := conductor.get():
        own.allow_for(size)


class Abandoned(BaseException):
    """Ends a strand where it waits."""


class Strand(Conductor):
    def __init__(self, work: Callable[[], object], parts: Sequence[SetAside]) -> None:
        self.result: object = None
        self.error: BaseException | None = None
        self.is_done = self._is_abandoned = False
        self.stop: Stop | None = None  # at which it waits
        self.progress = 0, 0, False, 0, 0
        self._work, self._parts = work, parts
        self._condition: Callable[[], bool] | None = None
        self._greenlet = greenlet(self._run)
        self._greenlet.gr_context = copy_context()

    def arrive(self, stop: Stop) -> None:
        # Blocks come in rising order, and in falling order backward. Any other step begins a further lap.
        sign, (lap, latest, *_), (block, layer, part) = -1 if stop.is_backward else 1, self.progress, stop.place
        # A block is recomputed before its backward pass, and in rising order.
        inner = 1 if stop.is_recomputing else sign
        self.progress = lap + (sign * block < latest), sign * block, inner < 0, inner * layer, inner * part
        if all([group.is_present for group in stop.groups]):
            return
        try:
            self.stop = stop
            for group in stop.groups:
                group.holders.add(self)
            self._wait()
        finally:
            self.stop = None
            for group in stop.groups:
                group.holders.discard(self)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        if not condition():
            self._condition = condition
            self._wait()
            self._condition = None

    def is_ready(self) -> bool:
        if self.stop:
            return all([group.is_present for group in self.stop.groups])
        return not self.is_done and (self._condition is None or self._condition())

    def go_on(self) -> None:
        """Returns when it waits again, or is done."""
        self._greenlet.switch()

    def abandon(self) -> None:
        """Paddle's C++ may be on its stack, which has to be unwound."""
        self._is_abandoned = True
        while self._greenlet:
            self._greenlet.throw(Abandoned)
        self.is_done, self.error = True, None

    def _run(self) -> None:
        try:
            conductor.set(self)
            self.result = self._work()
        except BaseException as error:
            self.error = error
        finally:
            self.is_done = True
            for part in self._parts:
                part()

    def _wait(self) -> None:
        if self._is_abandoned:  # the user's code has caught it
            raise Abandoned
        taken = []
        try:
            for part in self._parts:
                taken.append(part())
            parent = getcurrent().parent
            assert parent is not None
            parent.switch()
        finally:
            for put_back in taken:
                put_back()


class Waves:
    """Chooses which strand runs next. See Note [Waves]."""

    def __init__(self, strands: Sequence[Strand], between_waves: Callable[[], None]) -> None:
        self._strands, self._between_waves = strands, between_waves
        self._latest = -1
        self._wave: Stop | None = None

    def run_next(self) -> Strand | None:
        """Lets one strand run until it waits or is done. Returns it, or None if all were done."""
        count = len(self._strands)
        in_turn = ((self._latest + step) % count for step in range(1, count + 1))
        number = next((number for number in in_turn if self._strands[number].is_ready()), None)
        if number is None and (number := self._begin_wave()) is None:
            return None
        self._latest, strand = number, self._strands[number]
        strand.go_on()
        if strand.stop:
            strand.stop.fetcher.expect(strand.stop.groups)
        return strand

    def end_wave(self) -> None:
        if wave := self._wave:
            self._wave = None
            for group in wave.groups:
                group.holders.discard(self)
            wave.fetcher.evict_unused()

    def _begin_wave(self) -> int | None:
        self.end_wave()
        self._between_waves()
        waiting = [(strand.progress, number) for number, strand in enumerate(self._strands) if strand.stop]
        if not waiting:
            return None
        least, number = min(waiting)
        if (stop := self._strands[number].stop) and stop.readers:
            level = [entry for entry in waiting if entry[0][:3] == least[:3]]
            number = min(level, key=lambda entry: (self._latecomers(entry[1]), entry))[1]
        self._wave = self._strands[number].stop
        assert self._wave
        for group in self._wave.groups:
            group.holders.add(self)
        return number

    def _latecomers(self, number: int) -> float:
        """How many nodes would miss a wave at this strand's expert. See Note [Experts in the backward pass]."""
        stop = self._strands[number].stop
        if not (stop and stop.readers):
            return math.inf
        return len(stop.readers) - sum([one.stop.groups == stop.groups for one in self._strands if one.stop])
