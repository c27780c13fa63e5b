"""Chooses the held-out data, the same in every run and on every rank, so that a resumed run never trains on it."""

import random
from collections import defaultdict
from typing import TypeVar

from toolkit.files import DataError

Item = TypeVar("Item")
Labelled = list[tuple[str, str]]


def hold_out(items: list[Item], count: int) -> tuple[list[Item], list[Item]]:
    """Return training and held-out items: `count` of the latter, or a fifth if that is less. No item is in both."""
    distinct = list(dict.fromkeys(map(repr, items)))
    if len(distinct) < 2:
        raise DataError(
            f"The data makes {len(distinct)} distinct sequence(s), too few to train on some and hold others out. "
            "Add data. For plain text, a smaller --sequence_length helps too."
        )
    items = list(items)
    random.Random(0).shuffle(items)
    count = max(0, min(count, max(1, len(distinct) // 5)))
    held_out = dict(list({repr(item): item for item in items}.items())[:count])
    return [item for item in items if repr(item) not in held_out], list(held_out.values())


def hold_out_by_class(rows: Labelled, share: float) -> tuple[Labelled, Labelled]:
    """Holds out `share` of each class, and never its last text. No text is on both sides."""
    classes = defaultdict(list)
    for text, label in dict(rows).items():
        classes[label].append(text)
    held_out = set()
    for texts in classes.values():
        held_out.update(random.Random(0).sample(texts, min(len(texts) - 1, max(1, round(share * len(texts))))))
    if not held_out:
        raise DataError("No class has two different texts, so none can be held out. Are the columns the right ones?")
    return [row for row in rows if row[0] not in held_out], [row for row in rows if row[0] in held_out]
