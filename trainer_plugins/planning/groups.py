"""Which tensors come to the device together.

A *scope* is a layer, by its number in the model. A tensor's scopes run from the repeated block that contains it down to
the layer that holds it. For `layers.3.mlp.up_proj.weight` they are `layers.3`, its `mlp` and that one's `up_proj`. The
tensor comes up with the first of them whose tensors all fit the limit, and otherwise alone.
"""

from collections import Counter
from collections.abc import Sequence

Scopes = tuple[int, ...]

# Three groups and their gradients are on the device at once, and they should leave most of it to the activations.
_GROUPS_IN_THE_ROOM = 16
_BUCKETS_IN_A_GROUP = 16  # with the default bucket, a layer of an 8B model is one group
_GROUPS_IN_A_LIST = 4  # about as much as ordinary layers have on the device at once


def size_limit(bucket_bytes: int, room: int | None) -> int:
    """The most bytes of a group with several tensors. `room` is what the job may use of the device, if it is known."""
    limit = _BUCKETS_IN_A_GROUP * bucket_bytes
    return limit if room is None else min(limit, room // _GROUPS_IN_THE_ROOM)


def is_long_list(size: int, limit: int) -> bool:
    """Whether the experts of one list, of `size` bytes together, are too large to be on the device all at once."""
    return size > _GROUPS_IN_A_LIST * limit


def owners(sizes: Sequence[int], scopes: Sequence[Scopes], limit: int) -> list[int | None]:
    """For each tensor, the scope with which it comes up, or None if it comes alone."""
    totals: Counter[int] = Counter()
    for size, own in zip(sizes, scopes, strict=True):
        for scope in own:
            totals[scope] += size
    return [next((scope for scope in own if totals[scope] <= limit), None) for own in scopes]


def group_sizes(sizes: Sequence[int], scopes: Sequence[Scopes], limit: int) -> list[int]:
    """The bytes of each group, in the order of their first tensors."""
    found: Counter[tuple[bool, int]] = Counter()
    for number, (size, owner) in enumerate(zip(sizes, owners(sizes, scopes, limit), strict=True)):
        found[(True, number) if owner is None else (False, owner)] += size
    return list(found.values())
