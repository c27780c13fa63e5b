"""A group: tensors that have memory on the device only for a while, and that get it and lose it together.

               prefetch()             wait()              evict()
    EVICTED ---------------> LOADING --------> RESIDENT -----------> EVICTED
                                                |    ^
                   other code touches a tensor  v    |  nothing refers to it any more
                                               BORROWED

Note [A new buffer for each visit]
A group's tensors are views of one device buffer, which comes from Paddle's allocator each time. A fixed ring of buffers
would be unsafe: any operator may return a view of a weight with no trace in Python, the graph may save that view, and
the next group in the same slot would change its values. The allocator frees a buffer only with its last view, and in a
steady pass it hands out the same three blocks in turn.

Note [Changes to a resident tensor]
A group's source has the true values, so whatever other code writes on the device has to go back before the eviction.
- An operator that works in place raises the tensor's version, and new memory changes its address. Both are compared.
- A method that writes, such as `set_value`, is announced through `expect`.
- A write through a view's `copy_`, through `out=` or by a collective leaves no trace. So a tensor that the user's code
  has had in its hands is read back and compared with the source. Paddle's and the trainers' layers are spared that.

Note [Originals and rounded weights]
With `--offload_frozen_bits`, a source has codes beside the values. A pass, forward or backward, gets what they expand
to. All other code gets the originals, so that a save or a merge cannot pass rounded weights off as those. A group that
is on the device in the one form when the other is wanted *switches*.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from itertools import compress
from operator import ne
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import absence
from trainer_plugins.hooks.interception import Effect

T_co = TypeVar("T_co", covariant=True)


class State(Enum):
    EVICTED = auto()  # the tensors are absent
    LOADING = auto()  # so they still are, and their values are on the way
    RESIDENT = auto()
    BORROWED = auto()  # resident for as long as other code refers to one of them


class Pending(Protocol[T_co]):
    def wait(self) -> T_co:
        """The result, which kernels launched from now on may use."""

    def cancel(self) -> None:
        """It is not wanted after all."""


class Run(NamedTuple):
    """Neighbours among a group's tensors that lie in one flat buffer. `starts` and `stops` are in elements."""

    first: int  # the index of the first
    starts: list[int]
    stops: list[int]
    shapes: list[list[int]]


Loaded = list[tuple[Tensor, Run]]  # device buffers, nearly always one


class Ready(NamedTuple):
    """Buffers that are on the device already."""

    loaded: Loaded
    edition: Hashable = None  # of the source, when it had these values

    def wait(self) -> Loaded:
        return self.loaded

    def cancel(self) -> None:
        return


class Source(Protocol):
    """Where a group's values are while it is evicted. An `index` is a position in `tensors`."""

    tensors: list[Tensor]
    size: int  # in bytes
    has_codes: bool = False  # at its latest load
    stays: bool = False  # whether its group is evicted only when the room is needed

    def load(self, *, for_pass: bool) -> Pending[Loaded]:
        """Starts to bring the values to the device."""

    def edition(self) -> Hashable:
        """It changes with the values, other than by a step. None says that there is no telling."""
        return None

    def read_ahead(self) -> None:
        """A pass is expected to load it soon."""
        return

    def forget_reading(self) -> None:
        """It is not, after all."""
        return

    def is_rounded(self, index: int) -> bool:
        return False

    def is_ready(self) -> bool:
        """Whether `load` would return at once."""
        return True

    def store(self, index: int) -> None:
        """Keeps what other code has made of a tensor that has memory."""

    def refresh(self) -> None:
        """Overwrites the tensors, which have memory, with the values after a step."""

    def read(self, index: int, start: int, length: int) -> Tensor:
        """Elements of a tensor, in host memory."""

    def unchanged_bytes(self, index: int) -> np.ndarray:
        """What a tensor, which has memory, holds as long as nobody writes to it."""

    def present_bytes(self, index: int) -> np.ndarray:
        """What it holds now."""

    def after_eviction(self) -> None:
        return


class Group:
    def __init__(self, source: Source) -> None:
        self.source, self.tensors, self.state = source, source.tensors, State.EVICTED
        self.is_present = False  # RESIDENT or BORROWED. A property would cost each layer dozens of calls
        self.holders: set[Hashable] = set()  # the calls and other reasons for which it may not be evicted
        self.companions: list[Group] = []  # tensors that have been split off, which its layers still need
        self.origin: Group | None = None  # from which it was split off
        self.is_shared = False  # whether several layers use parts of it, so that it waits for the next one's turn
        self.is_routed = False  # whether it is of an expert, which a pass may or may not need
        self.is_stack = False  # whether its layer takes it an expert at a time, unless it has to have it whole
        self.is_rounded = False  # whether it is present with what codes have expanded to
        self.shows_originals = False  # whether it is present with the values, although it has codes
        self.is_changing = False  # whether an edit is on its way to the source, so that the group may not give way
        self.spare: Ready | None = None  # see Note [Spare copies]
        self._pending: Pending[Loaded] | None = None
        self._is_for_pass = False  # of the latest load
        self._visit: _Visit | None = None
        self._is_stale = False  # whether the source is being updated, so that a difference from it is no edit
        for tensor in self.tensors:
            absence.make_absent(tensor)

    def prefetch(self, *, for_pass: bool = False) -> None:
        if self.spare and not (for_pass and self.spare.edition == self.source.edition()):
            self.spare = None
        self._pending = self.spare or self.source.load(for_pass=for_pass)
        self.state, self._is_for_pass = State.LOADING, for_pass

    def bring(self, *, for_pass: bool = False) -> None:
        """At once, unless it is there."""
        if self.state is State.EVICTED:
            self.prefetch(for_pass=for_pass)
        if self.state is State.LOADING:
            self.wait()

    def wait(self) -> None:
        """Gives the tensors the memory that was prefetched."""
        loaded = self._take_pending().wait()
        self.install(self.source.load(for_pass=self._is_for_pass).wait() if self._keep_new_memory() else loaded)

    def switch(self, *, for_pass: bool) -> None:
        """Loads a group that is present anew. See Note [Originals and rounded weights]."""
        self.keep_changes()
        state, shared = self.state, self._visit.shared if self._visit else set()
        loaded, self._is_for_pass = self.source.load(for_pass=for_pass).wait(), for_pass
        self.install(loaded)
        self.state = state
        for index in shared:
            self.expect(self.tensors[index], Effect.SHARES)

    def cancel(self) -> None:
        if self.state is State.LOADING:
            self._take_pending().cancel()

    def install(self, loaded: Loaded) -> None:
        for buffer, run in loaded:
            tensors.point_at(self.tensors[run.first : run.first + len(run.starts)], buffer, *run[1:])
        self.is_rounded = self.source.has_codes and self._is_for_pass
        self.shows_originals = self.source.has_codes and not self._is_for_pass
        self._visit = _Visit(self.source, loaded, self.is_rounded)
        self.state, self.is_present = State.RESIDENT, True

    def can_be_spared(self) -> bool:
        """Whether its buffers would serve a later pass as they are."""
        is_as_loaded = self._is_for_pass and self._visit is not None and not (self._visit.was_edited or self._is_stale)
        return is_as_loaded and not self.is_stack and self.source.edition() is not None

    def evict(self, *, keeps_spare: bool = False) -> None:
        self.keep_changes()
        is_kept = keeps_spare and self.can_be_spared()
        spare = Ready(self._visit.loaded, self.source.edition()) if is_kept and self._visit else None
        self.abandon()
        absence.make_absent_again(self.tensors)
        self.spare = spare
        self.source.after_eviction()

    def abandon(self) -> None:
        """Its tensors go on without it, as they are."""
        self.state, self.is_present, self._visit, self._is_stale = State.EVICTED, False, None, False
        self.is_rounded, self.shows_originals, self.spare = False, False, None

    def is_viewed(self) -> bool:
        """Whether other code, or a gradient graph, has a view of the group's memory."""
        return self._visit is not None and self._visit.is_viewed()

    def is_in_other_hands(self) -> bool:
        """Between passes: whether other code counts on its tensors keeping the memory that they have."""
        return self.is_present and (bool(self.holders) or self.state is State.BORROWED or self.is_viewed())

    def expect(self, tensor: Tensor, effect: Effect) -> None:
        """Other code is about to do this to a tensor of the group, which is present."""
        if self._visit and effect is not Effect.READS:
            self._visit.expect(self.index(id(tensor)), effect)

    def keep_changes(self) -> None:
        """See Note [Changes to a resident tensor]."""
        if not (self.is_present and self._visit):
            self._keep_new_memory()
        elif not self._is_stale and (changed := self._visit.changed()):
            try:
                self.is_changing = self._visit.was_edited = True
                self._store(self._visit, changed)
            finally:
                self.is_changing = False

    def begin_update(self) -> None:
        """The step is about to change the source. `refresh` ends that."""
        self._is_stale = self.is_present and not self.source.stays

    def refresh(self) -> None:
        """Brings a group that has stayed on the device through a step up to date, in place, and so its views too."""
        if self._is_stale and self.is_present and self._visit:
            self.source.refresh()
            self._visit.renew()
        self._is_stale = False

    @contextmanager
    def being_updated(self) -> Iterator[None]:
        """Inside, the step changes the tensors and stores them itself."""
        try:
            self.holders.add(self)
            yield
        finally:
            self.holders.discard(self)
            if self._visit:
                self._visit.renew()

    def member(self, identity: int) -> Tensor:
        """The tensor with this `id`."""
        return self.tensors[self.index(identity)]

    def index(self, identity: int) -> int:
        """Of the tensor with this `id`."""
        return list(map(id, self.tensors)).index(identity)

    def _store(self, visit: "_Visit", changed: set[int]) -> None:
        for index in changed:
            if self.is_rounded and self.source.is_rounded(index):
                visit.renew()
                raise RuntimeError(
                    f"A forward or backward pass has written to {self.tensors[index].name}, of which it only had "
                    "the rounded values. Write to it between the passes, or remove --offload_frozen_bits."
                )
            self.source.store(index)
            absence.note_shape(self.tensors[index])
        visit.renew()

    def _take_pending(self) -> Pending[Loaded]:
        pending, self._pending, self.state = self._pending, None, State.EVICTED
        assert pending
        return pending

    def _keep_new_memory(self) -> bool:
        """An initializer gives an absent tensor its value without asking. Returns whether any has."""
        if absence.are_absent(self.tensors):
            return False
        given = [index for index, tensor in enumerate(self.tensors) if not absence.is_absent(tensor)]
        for index in given:
            self.source.store(index)
            absence.make_absent(self.tensors[index])
        return bool(given)


class _Visit:
    """What is known of a group's tensors from their arrival on the device until their eviction."""

    def __init__(self, source: Source, loaded: Loaded, is_rounded: bool) -> None:
        self._source, self._buffers, self._is_rounded = source, [buffer for buffer, _ in loaded], is_rounded
        self.loaded, self.was_edited = loaded, False
        self.shared: set[int] = set()
        self._stamps = self._first_stamps = tensors.stamps(source.tensors)
        self._written: set[int] = set()
        self._unchanged: dict[int, np.ndarray] = {}  # of those that may be written with no trace

    def expect(self, index: int, effect: Effect) -> None:
        if effect is Effect.WRITES:
            self._written.add(index)
            absence.set_blank(self._source.tensors[index], blank=False)
            return
        self.shared.add(index)
        is_known = index in self._unchanged or index in self._written
        if not (is_known or (self._is_rounded and self._source.is_rounded(index))):
            self._unchanged[index] = self._source.unchanged_bytes(index)

    def changed(self) -> set[int]:
        stamps = tensors.stamps(self._source.tensors)
        found = self._written.union(compress(range(len(stamps)), map(ne, stamps, self._stamps)))
        for index in self._unchanged.keys() - found:
            if not np.array_equal(self._unchanged[index], self._source.present_bytes(index)):
                found.add(index)
        return found

    def renew(self) -> None:
        """The source and the tensors agree again. The same views of them may still be about."""
        self._stamps = tensors.stamps(self._source.tensors)
        known = [n for n in {*self._unchanged, *self._written} if not (self._is_rounded and self._source.is_rounded(n))]
        self._unchanged = {index: self._source.unchanged_bytes(index) for index in known}
        self._written = set()

    def is_viewed(self) -> bool:
        members = self._source.tensors
        stamps, first = tensors.stamps(members), self._first_stamps
        moved = [] if stamps == first else [members[n] for n in range(len(members)) if stamps[n][1] != first[n][1]]
        owners = sum(map(references.owners_of_memory, self._buffers)) - len(self._buffers)
        return owners > len(members) - len(moved) or any(map(references.is_viewed, moved))
