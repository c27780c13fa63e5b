"""What one training run of `check` leaves behind."""

from dataclasses import dataclass

import numpy as np


class Unavailable(Exception):
    """This Paddle, device or number of ranks cannot make the run."""


@dataclass
class Run:
    values: dict[str, np.ndarray]  # what has to equal the stock run's
    device_bytes: int | None
    step_starts: list[float]

    @property
    def step_seconds(self) -> float:
        """The first step compiles kernels and lays out buckets, so it does not count."""
        return float(np.median(np.diff(self.step_starts)[1:]))

    def furthest_from(self, stock: "Run") -> tuple[str, float]:
        """The tensor with the largest difference, relative to its norm. One that is missing or NaN is at infinity."""
        names = sorted(self.values.keys() | stock.values.keys())
        differences = {name: _difference(self.values.get(name), stock.values.get(name)) for name in names}
        return max(differences.items(), key=lambda item: item[1])


def _difference(found: np.ndarray | None, wanted: np.ndarray | None) -> float:
    if found is None or wanted is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return np.inf
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    difference = np.linalg.norm(found - wanted) / max(float(np.linalg.norm(wanted)), 1e-30)
    return float(difference) if np.isfinite(difference) else np.inf
