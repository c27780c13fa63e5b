"""Collectives that one rank needs while the others may be anywhere: in other layers, or in the user's code.

The ranks' hosts meet in rounds. Each says where it is and which jobs it needs. All run the jobs of those that are least
far along, which then go on, and the rest stay for another round. So ranks may run different layers, as with experts.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainer_plugins.compat.paddle import gates
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.parallel.channel import Channel
from trainer_plugins.parallel.losses import Cause, LostRank, time_limit

T = TypeVar("T")
Call = tuple[int, tuple[Hashable, ...]]  # a job's number and its arguments

# How long a touch on rank 0 waits for ranks that say nothing. Rank 0 often works alone for long, and the others seldom
# do. Every other wait lasts up to `time_limit()`.
PATIENCE_OF_RANK_0 = 60.0


class Moment(IntEnum):
    """Where a rank is, from the least far along."""

    IN_PASS = 0  # it needs its jobs now
    AFTER_PASS = 1
    TOUCHING = 2  # user code wants something, which it gets once no rank is in a pass
    BEFORE_CHANGE = 3  # it is about to change what the others may still want to read
    COLLECTIVE = 4  # of the trainer's or the user's
    STEP = 5


class Request(NamedTuple):
    own: bool  # whether this rank has asked for the job
    askers: int


class _Message(NamedTuple):
    moment: int
    calls: Sequence[Call]
    value: Any


class Schedule:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._channel = Channel(ranks.members, ranks.members[ranks.rank], lambda value: ranks.objects(value)[0])
        self._jobs: list[weakref.WeakMethod[Callable[..., None]]] = []
        self._batch: list[Call] | None = None
        self._touched: str | None = None
        self._turn = threading.RLock()
        self.foreign_collectives = 0  # how many other code has started

    def add(self, job: Callable[..., None]) -> Callable[..., Call]:
        """`job` is a method that takes a `Request` and then a call's arguments. Every rank adds the same, in order."""
        number = len(self._jobs)
        self._jobs.append(weakref.WeakMethod(job))
        return lambda *args: (number, args)

    def ask(self, call: Call) -> None:
        """Has all ranks run a job for a pass: now, or when the enclosing `batch` ends."""
        if self._batch is None:
            self.meet(Moment.IN_PASS, [call])
        else:
            self._batch.append(call)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """All that is asked for inside takes one round."""
        calls: list[Call] = []
        self._batch = calls
        try:
            yield
        finally:
            self._batch = None
        if calls:
            self.meet(Moment.IN_PASS, calls)

    def touch(self, call: Call, what: str) -> None:
        """Has all ranks run a job for the user's code, which wants `what`."""
        with self.touching(what):
            self.meet(Moment.TOUCHING, [call])

    @contextmanager
    def touching(self, what: str) -> Iterator[None]:
        """Inside, rank 0 does not wait for long: the others may have no idea that it needs them."""
        before, self._touched = self._touched, what
        try:
            yield
        finally:
            self._touched = before

    def meet(self, moment: Moment, calls: Sequence[Call] = (), value: object = None) -> list[Any]:
        """Serves the others until none is less far along. Returns each rank's `value`."""
        if not self._turn.acquire(blocking=False):
            raise RuntimeError("Two threads use the model at once, which on several ranks mixes up their collectives.")
        try:
            return self._meet(moment, calls, value)
        finally:
            self._turn.release()

    def _meet(self, moment: Moment, calls: Sequence[Call], value: object) -> list[Any]:
        while True:
            messages = self._round(_Message(int(moment), calls, value))
            least = min(message.moment for message in messages)
            if least == Moment.COLLECTIVE and any(message.moment != least for message in messages):
                self._channel.close()
                raise RuntimeError(
                    "Some ranks have started a collective while the others are at the optimizer's step, so they would "
                    "wait for each other for ever. Call collectives on every rank."
                )
            askers = Counter(call for message in messages if message.moment == least for call in message.calls)
            own = set(calls) if moment == least else set()
            self._run(askers, own, confirm=least == Moment.TOUCHING)
            if moment == least:
                return [message.value for message in messages]

    def before_change(self, call: Call) -> None:
        """Has all ranks run a job, once none of them wants to read what that changes."""
        self.meet(Moment.BEFORE_CHANGE, [call])

    def end_pass(self) -> None:
        """Keeps the ranks in step, so that they ask for the same jobs in the same round."""
        self.meet(Moment.AFTER_PASS)

    def values(self, value: T) -> list[T]:
        """One from each rank, where all are known to come: in the step, or in a job."""
        return self.meet(Moment.STEP, value=value)

    def total(self, values: np.ndarray) -> np.ndarray:
        where = np.flatnonzero(values)
        total = np.zeros(len(values))
        for indices, terms in self.values((where.tolist(), values[where].tolist())):
            total[indices] += terms
        return total

    def guard_collectives(self, *, on: bool) -> None:
        """While it is on, a rank serves the others before it enters any collective that is not ours."""
        gates.close(self.ranks.group, self.ranks.members, self._before_collective if on else None)

    def _before_collective(self) -> None:
        self.foreign_collectives += 1
        if not self._channel.is_open:  # the run has failed, and the script has chosen to go on
            return
        try:
            self.meet(Moment.COLLECTIVE)
        except LostRank as error:
            if error.loss.cause is not Cause.LEFT:  # one that has only given up a run may still join the collective
                raise

    def _round(self, message: _Message) -> list[_Message]:
        seconds, is_brief = time_limit(), self._touched is not None and self.ranks.rank == 0
        try:
            return self._channel.all_gather(message, min(seconds, PATIENCE_OF_RANK_0) if is_brief else seconds)
        except LostRank as error:
            if self._touched is None:
                raise
            raise LostRank(
                error.loss,
                f"Rank {self.ranks.members[self.ranks.rank]} touched {self._touched}, which needs all the ranks, and "
                f"{error.loss}. Touch it on every rank, or have the others wait in paddle.distributed.barrier().",
            ) from None

    def _run(self, askers: Counter[Call], own: set[Call], *, confirm: bool) -> None:
        jobs = {call: self._jobs[call[0]]() for call in askers}
        if confirm and not all(self.values(None not in jobs.values())):
            raise RuntimeError("One rank reads sharded optimizer state after another has deleted its optimizer.")
        for call, job in jobs.items():
            assert job is not None
            job(Request(call in own, askers[call]), *call[1])


_schedules: dict[Ranks, Schedule] = {}


def schedule_of(ranks: Ranks) -> Schedule:
    """One for each group of ranks, so that an earlier run's sharded state can still be read. All ranks call it."""
    known = _schedules.get(ranks)
    facts = ranks.numbers(len(known._jobs) if known and known._channel.is_open else -1)
    if known is None or min(facts) < 0 or len(set(facts)) > 1:  # a run has failed on some ranks only
        if known:
            known._channel.close()
        _schedules[ranks] = Schedule(ranks)
    return _schedules[ranks]
