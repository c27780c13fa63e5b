"""Groups that other code has touched with no layer running.

Note [Borrowed groups]
Code that says `layer.weight` may keep the tensor and give it to any operator later, unseen. So its group is BORROWED
until nothing refers to the tensor any more: until Python's count of references is back where it was when the tensor was
handed out, and no gradient graph has saved it since. We look whenever another group is wanted, and before each pass.
"""

import sys
from collections import deque

from trainer_plugins.groups.group import Group, State
from trainer_plugins.runtime.keeping import savers


class BorrowedWeights:
    def __init__(self) -> None:
        # `astype` and the like may return the parameter itself, in a call that hides how many others refer to it.
        self.returned: deque[Group] = deque(maxlen=4)
        self._references: dict[Group, dict[int, int]] = {}  # that each tensor had when it was handed out, by index
        self._savers: dict[Group, int] = {}  # when the loan began
        self._next_look = 0

    def __len__(self) -> int:
        return len(self._references)

    @property
    def is_due(self) -> bool:
        """Whether to look for groups that can leave. A look costs time for each, so with many it is done less often."""
        return len(self._references) >= self._next_look

    def lend(self, group: Group) -> None:
        if group not in self._references:
            self._savers[group], self._references[group] = savers(group), {}
        group.state = State.BORROWED

    def hand_out(self, group: Group, identity: int) -> None:
        """Other code is about to get the tensor with this `id`."""
        index = group.index(identity)
        now, counts = sys.getrefcount(group.tensors[index]), self._references[group]
        counts[index] = min(now, counts.get(index, now))

    def discount(self, group: Group, identity: int, layers: int) -> None:
        """Stops counting the references of `layers` more layers that have since got the tensor as a parameter.

        After `head.weight = embedding.weight`, the head refers to the tensor for good. That is no reason to keep it on
        the device, because the head fetches it whenever it runs.
        """
        counts, index = self._references.get(group, {}), group.index(identity)
        if index in counts:
            counts[index] += layers

    def end(self, group: Group) -> None:
        if group.state is State.BORROWED:
            group.state = State.RESIDENT
        self._references.pop(group, None)
        self._savers.pop(group, None)

    def end_unused(self) -> None:
        for group in [group for group in self._references if not self._is_referred_to(group)]:
            self.end(group)
        self._next_look = len(self._references) * 9 // 8

    def _is_referred_to(self, group: Group) -> bool:
        counts = self._references[group].items()
        if group in self.returned or any(sys.getrefcount(group.tensors[index]) > count for index, count in counts):
            return True
        return savers(group) > self._savers[group]
