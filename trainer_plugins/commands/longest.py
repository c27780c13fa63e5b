"""The longest rows for which some mode fits."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

from trainer_plugins.commands.modes import Mode

_MOST_TOKENS = 1 << 26


def longest_sequence(modes: Sequence[Mode], fits: Callable[[Mode, int], bool]) -> int:
    """In tokens, or 0. A mode is searched only if it beats those before it, so the most frugal go first."""

    def is_too_long(mode: Mode, length: int) -> bool:
        return not fits(mode, length)

    longest = 0
    for mode in sorted(modes, key=lambda mode: (mode.recompute, mode.activations, mode.parameters), reverse=True):
        if fits(mode, longest + 1):
            longest = bisect_left(range(_MOST_TOKENS), True, longest + 2, key=partial(is_too_long, mode)) - 1
    return longest
