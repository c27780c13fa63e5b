"""What a lane's stored gradients still have to be multiplied by. Nothing else writes it."""

import numpy as np


class Scale:
    """Scaling gradients in host memory would cost a pass over them, so the update's own pass does it."""

    def __init__(self) -> None:
        self._factor, self._unchecked, self._overflowed = 1.0, False, False

    @property
    def factor(self) -> float:
        return self._factor

    @property
    def unchecked(self) -> bool:
        """Whether the loss scaler has left the search for an overflow to the step."""
        return self._unchecked

    @property
    def overflowed(self) -> bool:
        """Whether `search` has found an overflow, which the stored gradients may no longer show."""
        return self._overflowed

    def search(self, values: np.ndarray) -> None:
        """Other code is about to get these values. If it clamps or clears them, the step still has to be skipped."""
        self._overflowed |= self._unchecked and not np.isfinite(values).all()

    def multiply(self, factor: float) -> None:
        self._factor *= factor

    def take(self) -> float:
        """The factor, which the caller now applies."""
        factor, self._factor = self._factor, 1.0
        return factor

    def unscale(self, loss_scale: float) -> None:
        self._factor, self._unchecked = self._factor / loss_scale, True

    def reset(self) -> None:
        """The gradients have been cleared."""
        self._factor, self._unchecked, self._overflowed = 1.0, False, False
