"""Keeps a result for as long as what it was computed from stays the same.

Note [Steps that repeat]
User code may change an option of the optimizer or of a parameter at any time, also in ways that no hook can see, as in
`param.optimize_attr["learning_rate"] = 0.1`. So each step reads them all again. What it derives from them, mostly
arrays with a value for each parameter, is nearly always what the last step derived. Deriving is the costly part: the
passes have emptied the processor's caches, and then each NumPy call takes 10 to 20 microseconds, however short its
array. So a step:
1. reads the plain values, with one C-level `map` where each parameter has one;
2. compares them with the last step's;
3. derives anew only if they differ.
The arrays are shared between steps, so nobody may write to them.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo:
    """The latest result under each name."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[Any, Any]] = {}

    def get(self, name: Hashable, inputs: object, derive: Callable[[], T]) -> T:
        """`inputs` stands for all that `derive` depends on. It is kept, and compared with `==`."""
        latest = self._latest.get(name)
        if latest is None or latest[0] != inputs:
            latest = self._latest[name] = inputs, derive()
        return latest[1]
