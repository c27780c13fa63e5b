"""Which weights a pass will need next, learnt from the passes before it."""

from collections.abc import Iterator

from trainer_plugins.weights.fetched import Fetched

_Context = tuple[bool, Fetched | None, Fetched | None]  # whether the pass goes backward, and its last two needs


class Forecast:
    """What followed the last two needs before is expected to follow again. One would mix up a tied weight's uses."""

    def __init__(self) -> None:
        self._next: dict[_Context, Fetched] = {}
        self._context: _Context = False, None, None

    def note(self, needed: Fetched, *, backward: bool) -> None:
        if backward != self._context[0]:
            self.end_pass()
            self._context = backward, None, None
        self._next[self._context] = needed
        self._context = backward, self._context[2], needed

    def end_pass(self) -> None:
        if self._context[2] is not None:
            self._next.pop(self._context, None)
        self._context = self._context[0], None, None

    def coming(self, size: int) -> Iterator[Fetched]:
        """The next needs, until they make up `size` bytes."""
        context = self._context
        while size > 0 and (following := self._next.get(context)):
            yield following
            size, context = size - following.size, (context[0], context[2], following)
