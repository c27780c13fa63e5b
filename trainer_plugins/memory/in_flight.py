"""Work that has been started and whose device memory is not yet free."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class InFlight:
    """A piece of work is finished once as many bytes have been started after it.

    By then the kernels that made those bytes have covered its time, so finishing it stalls nothing. And what is under
    way stays below twice the largest piece, whether the host runs far ahead of the device or not.
    """

    def __init__(self) -> None:
        self._pieces: deque[tuple[int, Callable[[], None]]] = deque()
        self._bytes, self._is_in_burst = 0, False

    def add(self, size: int, finish: Callable[[], None]) -> None:
        self._pieces.append((size, finish))
        self._bytes += size
        while not self._is_in_burst and len(self._pieces) > 1 and self._bytes >= 2 * self._pieces[0][0]:
            self._finish_oldest()

    @contextmanager
    def burst(self) -> Iterator[None]:
        """No kernel comes between the pieces that start inside, so none covers another. The earlier ones finish."""
        self.finish()
        try:
            self._is_in_burst = True
            yield
        finally:
            self._is_in_burst = False

    def finish(self) -> None:
        while self._pieces:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        size, finish = self._pieces.popleft()
        self._bytes -= size
        finish()
