"""How a rank can be lost to the others, and how long they wait for it."""

import math
import os
from enum import Enum
from typing import NamedTuple

LIMIT_VARIABLE = "PADDLE_PG_TIMEOUT"  # Paddle's own for its process groups, in milliseconds. No trainer has such a flag
# Paddle's default of 30 minutes is too short here: under NCCL the stock trainer waits for as long as rank 0 saves or
# evaluates, and 800 GB of state take an hour at 200 MB/s. A rank that has died is noticed at once, whatever the limit.
_DEFAULT_SECONDS = 2 * 3600.0
_LONGEST_SECONDS = 2e6  # `poll` takes milliseconds in 32 bits


def time_limit() -> float:
    """How many seconds a rank waits for another that is alive and says nothing."""
    text = os.environ.get(LIMIT_VARIABLE)
    if text is None:
        return _DEFAULT_SECONDS
    if not text.strip().isdecimal() or not int(text):
        raise ValueError(f"{LIMIT_VARIABLE} is {text!r}. Give a positive whole number of milliseconds, or unset it.")
    return min(int(text) / 1000, _LONGEST_SECONDS)


class Cause(Enum):
    ENDED = "has ended, or its machine cannot be reached"
    LEFT = "has failed and left the run"  # it has said so, and its process may go on
    LATE = "did not answer in {seconds:g} s"
    ABSENT = "did not connect to the first rank in {seconds:g} s"


class Loss(NamedTuple):
    """Ranks go by their numbers in the whole job, as their logs do."""

    ranks: tuple[int, ...]
    cause: Cause
    seconds: float = math.inf

    def __str__(self) -> str:
        who = f"rank{'s' * (len(self.ranks) > 1)} {', '.join(map(str, self.ranks))}"
        return f"{who} {self.cause.value.format(seconds=self.seconds)}"

    @property
    def remedy(self) -> str:
        if self.cause is Cause.LATE:
            return f"If it only has long work of its own, raise {LIMIT_VARIABLE}, which is in milliseconds."
        if self.cause is Cause.ABSENT:
            return "Unless its log shows an error, let it reach any TCP port at the first rank's endpoint."
        return "Its own log has the cause."


class LostRank(RuntimeError):
    def __init__(self, loss: Loss, text: str | None = None) -> None:
        super().__init__(text or f"The ranks cannot go on: {loss}. {loss.remedy}")
        self.loss = loss

    def __reduce__(self) -> tuple[type, tuple[Loss, str]]:
        return LostRank, (self.loss, str(self))
