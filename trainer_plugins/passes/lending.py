"""Weights that other code has touched with no layer running. They stay until nothing refers to them."""

import sys
from collections import Counter, deque

from trainer_plugins.compat.saved_tensors import PackedWeight
from trainer_plugins.weights.fetched import Fetched


def savers(fetched: Fetched) -> int:
    """It rises by one for each node of a gradient graph that saves one of the tensors."""
    return sum(map(PackedWeight.waiting_owners, fetched.params))


class Lending:
    def __init__(self) -> None:
        self.held: Counter[Fetched] = Counter()  # by `whole`, and by methods that are running
        self._lent: dict[Fetched, dict[int, int]] = {}  # with the references that each tensor had when handed out
        # `astype` and the like may return the parameter itself, in a call that hides how many others refer to it.
        self.returned: deque[Fetched] = deque(maxlen=4)
        self._savers: dict[Fetched, int] = {}  # when the loan began
        self._next_look = 0

    def __len__(self) -> int:
        return len(self._lent)

    def __contains__(self, fetched: Fetched) -> bool:
        return fetched in self._lent or self.held[fetched] > 0

    @property
    def is_due(self) -> bool:
        """Whether to look for loans that are over. The more of them last, the less often."""
        return len(self._lent) >= self._next_look

    def lend(self, fetched: Fetched) -> None:
        if fetched not in self._lent:
            self._lent[fetched], self._savers[fetched] = {}, savers(fetched)

    def hand_out(self, fetched: Fetched, identity: int) -> None:
        """Other code is about to get the tensor with this `id`."""
        index = list(map(id, fetched.params)).index(identity)
        now, counts = sys.getrefcount(fetched.params[index]), self._lent[fetched]
        counts[index] = min(now, counts.get(index, now))

    def discount(self, fetched: Fetched, identity: int, layers: int) -> None:
        """So many more layers have the tensor as a parameter, and fetch it when they run."""
        counts, index = self._lent.get(fetched, {}), list(map(id, fetched.params)).index(identity)
        if index in counts:
            counts[index] += layers

    def end(self, fetched: Fetched) -> None:
        self._lent.pop(fetched, None)
        self._savers.pop(fetched, None)

    def end_unused(self) -> list[Fetched]:
        over = [fetched for fetched in self._lent if self.held[fetched] <= 0 and not self._is_referred_to(fetched)]
        for fetched in over:
            self.end(fetched)
        self._next_look = len(self._lent) * 9 // 8
        return over

    def _is_referred_to(self, fetched: Fetched) -> bool:
        counts = self._lent[fetched].items()
        if fetched in self.returned or any(sys.getrefcount(fetched.params[index]) > count for index, count in counts):
            return True
        return savers(fetched) > self._savers[fetched]
