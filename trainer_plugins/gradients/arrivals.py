"""In what order, and when, one step's gradients came down to the host."""

from concurrent.futures import Future
from time import perf_counter

from trainer_plugins.planning.layout import Span

_FRESH_TO_A_REPEAT = 8  # a shared weight may get several gradients in one backward pass


class Arrivals:
    """The times are those at which copies ended, since the thread that launches them may be far ahead of the device."""

    def __init__(self) -> None:
        self.blocks: dict[int, None] = {}  # in the order of their first gradients
        self.times: list[float] = []  # of the first backward pass's gradients, by `perf_counter`
        self._fresh = self._repeated = 0  # elements

    @property
    def is_one_pass(self) -> bool:
        """Whether nearly all that has come so far was a parameter's first gradient."""
        return self._fresh > _FRESH_TO_A_REPEAT * self._repeated

    def note_first(self, span: Span, landing: Future[None]) -> None:
        self.blocks[span.block] = None
        self._fresh += span.length
        if self.is_one_pass:
            landing.add_done_callback(lambda _: self.times.append(perf_counter()))

    def note_repeat(self, span: Span) -> None:
        self._repeated += span.length
