"""Where the steps' time and bytes go, by the host's clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Meter:
    def __init__(self) -> None:
        self._under_way, self._since = 0, 0.0
        self._reset()

    def _reset(self) -> None:
        self._steps = self.to_host_bytes = self.to_device_bytes = self.disk_bytes = 0
        self._transfer = self._update = self._wait = 0.0

    def transfer_begins(self) -> None:
        self._since = self._since if self._under_way else perf_counter()
        self._under_way += 1

    def transfer_ends(self) -> None:
        self._under_way -= 1
        self._transfer += 0 if self._under_way else perf_counter() - self._since

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self._wait += perf_counter() - start

    @contextmanager
    def stepping(self) -> Iterator[None]:
        start, waited = perf_counter(), self._wait
        yield
        self._update += perf_counter() - start - (self._wait - waited)
        self._steps += 1

    def take(self) -> dict[str, float]:
        """The mean of a step, since the last call."""
        totals = {
            "transfer_seconds": self._transfer,  # with a copy under way, until the host saw that it had ended
            "update_seconds": self._update,
            "wait_seconds": self._wait,
            "bytes_to_host": self.to_host_bytes,
            "bytes_to_device": self.to_device_bytes,
            "disk_bytes": self.disk_bytes,
        }
        means = {name: round(total / self._steps, 6) for name, total in totals.items() if self._steps}
        self._reset()
        return means
