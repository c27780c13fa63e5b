"""What a pass will need next, learnt from the passes before it."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Forecast(Generic[T]):
    """What followed the last two needs before is expected to follow again, in each direction by itself.

    One need would not do. With a tied embedding E, a forward pass needs E, layer 1, ..., layer n, E. After the first E
    comes layer 1, and after the second nothing.
    """

    def __init__(self) -> None:
        self._next: dict[tuple[bool, T | None, T | None], T] = {}
        self._context: tuple[bool, T | None, T | None] = False, None, None  # whether backward, and the last two needs

    def note(self, needs: Iterable[T], *, backward: bool) -> None:
        if backward != self._context[0]:
            self.end_pass()
            self._context = backward, None, None
        for need in needs:
            self._next[self._context] = need
            self._context = backward, self._context[2], need

    def end_pass(self) -> None:
        if self._context[2] is not None:
            self._next.pop(self._context, None)
        self._context = self._context[0], None, None

    def coming(self) -> Iterator[T]:
        """The next needs, in order. Where a pass runs its layers in a loop, they have no end."""
        context = self._context
        while (following := self._next.get(context)) is not None:
            yield following
            context = context[0], context[2], following
