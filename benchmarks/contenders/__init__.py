"""The things that are timed, one module for each library, and the settings that they all share."""

from typing import Protocol

LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
# Gradients are standard normal, so their norm is the root of their number, and every step has to clip.
MAX_NORM = 1.0


class Workload(Protocol):
    """Built in a worker process, from a list of tensor shapes and the contender's options."""

    def refill(self) -> None:
        """Write new gradients, as a backward pass would. Not timed.

        Some contenders clip in place, and would have nothing left to clip in their next step.
        """

    def step(self) -> None:
        """Do the work that is timed."""
