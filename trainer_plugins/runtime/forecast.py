"""What a pass will need next, learnt from the passes before it."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

_MEMORY = 32  # guesses
_TOLERATED_MISSES = 0.03  # one miss is more than that, until two guesses have been right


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


class GuardedForecast(Forecast[T]):
    """For needs that the data chooses, such as experts. It expects nothing while it has lately been wrong.

    A router that sends tokens to every expert is as predictable as a stack of layers. One that skips some is not, and
    each wrong guess would cost an upload.
    """

    def __init__(self) -> None:
        super().__init__()
        self._misses = {False: 0.0, True: 0.0}  # their recent share of the guesses, by whether backward

    def note(self, needs: Iterable[T], *, backward: bool) -> None:
        super().note((), backward=backward)
        for need in needs:
            if (expected := self._next.get(self._context)) is not None:
                self._misses[backward] += ((expected != need) - self._misses[backward]) / _MEMORY
            super().note([need], backward=backward)

    def coming(self) -> Iterator[T]:
        return super().coming() if self._misses[self._context[0]] < _TOLERATED_MISSES else iter(())
