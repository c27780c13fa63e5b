"""Collectives that a rank needs in the middle of a pass, when the others may be elsewhere in the model.

With a mixture of experts, ranks run different layers and get different gradients, so no fixed order can work. Here the
ranks meet in rounds: each names the job that it needs, and all of them run every job that was named.
"""

from collections.abc import Callable

from trainer_plugins.compat.collectives import Ranks

Job = Callable[[bool], None]  # called with whether this rank asked for it
_END_OF_PASS, _END_OF_PASSES, _END_OF_STEP = -1, -2, -3


class Schedule:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._jobs: list[Job] = []

    def add(self, job: Job) -> Callable[[], None]:
        """Returns the function that asks for the job. Every rank adds the same jobs in the same order."""
        number = len(self._jobs)
        self._jobs.append(job)

        def ask() -> None:
            self._round(number)

        return ask

    def end_pass(self) -> None:
        """Serves the others until none needs anything, after which the user's own collectives are safe."""
        self._serve_until(_END_OF_PASS)

    def end_passes(self) -> None:
        """The same after a loop, such as generation, in which the ranks may run different numbers of passes."""
        self._serve_until(_END_OF_PASSES)

    def end_step(self) -> None:
        """Serves the others until all are here."""
        self._serve_until(_END_OF_STEP)

    def _serve_until(self, end: int) -> None:
        while max(self._round(end)) > end:
            pass

    def _round(self, own: int) -> list[int]:
        named = self.ranks.numbers(own)
        for number in sorted(set(named)):
            if number >= 0:
                self._jobs[number](number == own)
        return named
