"""Takes our flags out of a script's command line, where many scripts expect nothing but the name of a JSON file."""

from collections import deque
from collections.abc import Sequence
from dataclasses import fields
from typing import NamedTuple

from trainer_plugins.flags import NULL, Flags

_TYPES = {f"--{flag.name}": flag.type for flag in fields(Flags)}
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


class CommandLine(NamedTuple):
    flags: dict[str, object]  # by the name of their field
    ours: list[str]  # the words that gave them
    theirs: list[str]


def split(words: Sequence[str]) -> CommandLine:
    """Raises `ValueError` if a flag of ours has no value, or one of the wrong type."""
    found, waiting = CommandLine({}, [], []), deque(words)
    while waiting:
        word = waiting.popleft()
        name, has_value, value = word.partition("=")
        if name not in _TYPES:
            found.theirs.append(word)
            continue
        following = [] if has_value else _take_values(_TYPES[name], waiting)
        found.flags[name.removeprefix("--")] = _converted(name, [value] if has_value else following)
        found.ours.extend([word, *following])
    return found


def _take_values(kind: object, waiting: deque[str]) -> list[str]:
    if kind is bool:
        return [waiting.popleft()] if waiting and (waiting[0].lower() in _TRUTHS or waiting[0] == NULL) else []
    values: list[str] = []
    while waiting and not waiting[0].startswith("--") and (kind == list[str] or not values):
        values.append(waiting.popleft())
    return values


def _converted(name: str, values: list[str]) -> object:
    kind = _TYPES[name]
    if not values and kind is not bool:
        raise ValueError(f"{name} needs a value.")
    if values == [NULL]:
        return None
    try:
        if kind is bool:
            return _TRUTHS[values[0].lower()] if values else True
        return values if kind == list[str] else kind(values[0])  # type: ignore[operator]
    except (KeyError, ValueError):
        wanted = "true or false" if kind is bool else "a whole number" if kind is int else "a number"
        raise ValueError(f"{name} takes {wanted}, not {values[0]!r}.") from None
