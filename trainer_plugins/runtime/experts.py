"""Brings an expert's matrix to the device for one operator at a time, forward and backward.

Note [Experts in the backward pass]
Paddle runs a graph breadth first, so the backward passes of a layer's experts are interleaved, and all of them may be
under way at once. Holding each for its whole backward pass, as other layers are held, could take the room of all. So a
matrix of an expert is a group of its own, and our hooks on saved tensors keep only where in it a saved tensor lies. It
comes up when the node that has saved it runs.

The micro-batches of a round use different experts, so each interleaves them in its own way. A wave goes to the matrix
that the fewest would come too late for, and a few matrices *linger* on the device for those that do.
"""

import sys
from collections.abc import Iterable, Sized
from weakref import WeakKeyDictionary, WeakSet

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import callers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.expert_source import ExpertSource
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.registry import Groups
from trainer_plugins.hooks import backward, saved_tensors
from trainer_plugins.hooks.saved_hooks import Saver
from trainer_plugins.hooks.saved_tensors import Form, Packed
from trainer_plugins.runtime.fetcher import Fetcher
from trainer_plugins.runtime.waves import Place, Stop, conductor

_LINGERING = 2  # matrices


class Experts:
    def __init__(self, groups: Groups, fetcher: Fetcher) -> None:
        self._groups, self._fetcher = groups, fetcher
        self._unread: WeakKeyDictionary[Group, WeakSet[_Saved]] = WeakKeyDictionary()
        self._lingering: dict[Group, None] = {}  # the longest unused first

    def fetch(self, group: Group, place: Place, readers: Sized = ()) -> None:
        """It stays for as long as there is a view of it. `readers` are given for a node of the backward pass."""
        is_backward = backward.is_running()
        if isinstance(group.source, ExpertSource) and group.source.is_outdated():
            group.evict() if group.is_present else group.cancel()
        if own := conductor.get():
            own.arrive(Stop([group], self._fetcher, place, is_backward, is_backward and not readers, readers))
        holder = object()
        try:
            group.holders.add(holder)
            self._fetcher.for_pass([group], backward=is_backward)
        finally:
            group.holders.discard(holder)

    def clear(self) -> None:
        """No backward pass is under way."""
        self._let_go(list(self._lingering))

    def expect(self, group: Group, saved: "_Saved") -> None:
        self._unread.setdefault(group, WeakSet()).add(saved)

    def read(self, group: Group, place: Place, saved: "_Saved") -> None:
        if not isinstance(group.source, ExpertSource):  # the groups may have changed since
            if not (current := self._groups.of([saved.matrix])):
                return
            group = current[0]
        self.expect(group, saved)  # a retained graph reads it again
        self.fetch(group, place, unread := self._unread[group])
        unread.discard(saved)
        self._let_go([group])
        if unread:
            self._lingering[group] = None
            group.holders.add(self)
            self._let_go(list(self._lingering)[:-_LINGERING])

    def _let_go(self, groups: Iterable[Group]) -> None:
        for group in groups:
            self._lingering.pop(group, None)
            group.holders.discard(self)


class SavedExperts(Saver):
    """For one call of a layer. See Note [Experts in the backward pass]."""

    def __init__(self, experts: Experts) -> None:
        self._experts = experts
        self._watched: dict[Group, tuple[Place, Tensor]] = {}
        self._taken: set[Group] = set()
        self._left: set[Group] = set()

    def watch(self, group: Group, place: Place, weight: Tensor) -> None:
        """The group has one matrix, which is `weight` or a part of it."""
        self._watched = {one: known for one, known in self._watched.items() if one.is_present}
        self._watched[group] = place, weight

    def serves(self, group: Group) -> bool:
        """Whether the nodes that need it will fetch it themselves."""
        return group in self._taken and group not in self._left

    def pack(self, tensor: Tensor, *, is_checked: bool) -> Packed | None:
        if not (tensor.is_dense() and tensors.has_memory(tensor)):
            return None
        for group, (place, weight) in self._watched.items():
            matrix = group.tensors[0]
            if matrix.dtype == tensor.dtype and Tensor._is_shared_buffer_with(matrix, tensor):
                form, whole = saved_tensors.form_of(tensor), saved_tensors.form_of(tensors.alias(matrix))
                is_inside = whole.strides is None and whole.start <= form.start and form.stop <= whole.stop
                # A `PyLayer` gets the parameter itself back, and may add to its gradient.
                if not is_inside or (tensor.persistable and _is_for_py_layer()):
                    self._left.add(group)
                    return None
                self._taken.add(group)
                saved = _Saved(self._experts, group, place, form.shifted(-whole.start), tensor.stop_gradient)
                saved.versions = [(one, saved_tensors.version_of(one)) for one in (weight, matrix) if is_checked]
                return saved
        return None

    def pack_first(self, tensor: Tensor, *, is_checked: bool) -> Packed | None:
        return self.pack(tensor, is_checked=is_checked)


class _Saved(Packed):
    def __init__(self, experts: Experts, group: Group, place: Place, form: Form, stop_gradient: bool) -> None:
        self._experts, self._group, self._place = experts, group, place
        self._form, self._stop_gradient = form, stop_gradient
        self.matrix = group.tensors[0]
        self.versions: list[tuple[Tensor, int]] = []  # of the parameter and the matrix, if they are checked
        experts.expect(group, self)

    def read(self) -> Tensor:
        for weight, version in self.versions:
            saved_tensors.check_unchanged(self._form.shape, version, saved_tensors.version_of(weight))
        self._experts.read(self._group, self._place, self)
        view = saved_tensors.in_form(tensors.flat(self.matrix), self._form)
        view.stop_gradient = self._stop_gradient
        return view


def _is_for_py_layer() -> bool:
    return callers.outside(sys._getframe()).f_code.co_name == names.PY_LAYER_WRITER
