"""The layout of parameters in blocks, buckets and segments, as plain data.

A *block* is a unit of storage: consecutive small parameters that fit one bucket, or a single larger one.
A *bucket* is a unit of work: a range of a block. Each rank owns an equal *share* of every bucket, and a rank that
stores only its shares lays them end to end. A *segment* is the part of one parameter inside one share.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

ALIGNMENT = 64  # elements: matrix kernels slow down or fail on less aligned operands
_BLOCK_SHIFT = 40
ROW = 1 << 16  # elements that one thread takes at a time


class Span(NamedTuple):
    """Consecutive elements of one block."""

    block: int
    start: int  # in the block
    length: int
    local: int  # in this rank's shares of the block
    param: int = -1  # the first parameter in the span
    offset: int = 0  # in that parameter

    def part(self, skip: int, length: int) -> "Span":
        return Span(self.block, self.start + skip, length, self.local + skip, self.param, self.offset + skip)

    def cut(self, length: int) -> Iterator["Span"]:
        return (self.part(skip, min(length, self.length - skip)) for skip in range(0, self.length, length))


class Rows:
    """Segments cut into rows for the host kernels, with an array for each field of `Span`."""

    def __init__(self, segments: Sequence[Span]) -> None:
        rows = np.array([row for segment in segments for row in segment.cut(ROW)], np.int64).reshape(-1, 6)
        self.block, self.start, self.length, self.local, self.param, self.offset = np.ascontiguousarray(rows.T)

    def within(self, span: Span) -> slice:
        """The rows that begin in a span."""
        origin = (span.block << _BLOCK_SHIFT) + span.start
        return slice(*self.positions.searchsorted([origin, origin + span.length]))

    def around(self, span: Span) -> "Rows":
        """The rows that have elements of a span, which lies in one segment."""
        first = self.positions.searchsorted((span.block << _BLOCK_SHIFT) + span.start, "right") - 1
        chosen = slice(first, self.within(span).stop)
        fields = (self.block, self.start, self.length, self.local, self.param, self.offset)
        return Rows([Span(*row) for row in zip(*(field[chosen].tolist() for field in fields), strict=True)])

    @cached_property
    def positions(self) -> np.ndarray:
        """Of each row's first element, in one rising order over all blocks."""
        return (self.block << _BLOCK_SHIFT) + self.start


@dataclass(eq=False)
class Bucket:
    whole: Span  # on all ranks together
    share: Span  # this rank's part of it, padding included
    segments: list[Span]  # the parameters in the share
    members: np.ndarray  # the parameters in the whole bucket

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.segments)

    @cached_property
    def _params(self) -> np.ndarray:
        return np.array([segment.param for segment in self.segments], np.int64)

    def runs(self, kinds: np.ndarray, *, joined: bool) -> list[Span]:
        """The segments whose parameter has a kind of 0 or more; with `joined`, neighbours of one kind make one span."""
        own = kinds[self._params]
        if not joined or not len(own):
            return [self.segments[index] for index in np.flatnonzero(own >= 0)]
        edges = [0, *(np.flatnonzero(own[1:] != own[:-1]) + 1).tolist(), len(own)]
        ends = ((self.segments[a], self.segments[b - 1]) for a, b in pairwise(edges) if own[a] >= 0)
        return [first._replace(length=last.start + last.length - first.start) for first, last in ends]


@dataclass(eq=False)
class Block:
    number: int
    params: list[int]
    size: int  # padding included

    @property
    def whole(self) -> Span:
        return Span(self.number, 0, self.size, 0)


class Layout:
    """Places parameters of `sizes` elements, in order, in buckets of at most `capacity` elements.

    Without `split`, a larger parameter gets a bucket of its own size. Parameters of two `owners` never share a block.
    Buckets are cut when they are first asked for: counting a plan's bytes needs only the blocks.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        capacity: int,
        *,
        split: bool = True,
        rank: int = 0,
        ranks: int = 1,
        owners: Sequence[int] = (),
    ) -> None:
        self.rank, self.ranks, self._split = rank, ranks, split
        self.capacity = max(capacity - capacity % ranks, ranks)
        self.places: list[Span] = []  # each parameter, whole
        self.blocks: list[Block] = []
        for index, size in enumerate(sizes):
            self._place(size, apart=bool(owners) and owners[index] != owners[index - 1])
        for block in self.blocks:
            block.size += -block.size % ranks
        self.size = sum(block.size for block in self.blocks)
        self.largest_block = max(block.size for block in self.blocks)
        self.largest_share = (min(self.largest_block, self.capacity) if split else self.largest_block) // ranks
        self.bucket_count = sum(-(-block.size // self._bucket_size(block)) for block in self.blocks)

    @cached_property
    def buckets_of(self) -> list[list[Bucket]]:
        """By block."""
        return [
            [self._bucket(whole, block.params) for whole in block.whole.cut(self._bucket_size(block))]
            for block in self.blocks
        ]

    @cached_property
    def buckets(self) -> list[Bucket]:
        return [bucket for buckets in self.buckets_of for bucket in buckets]

    @cached_property
    def segments(self) -> list[list[Span]]:
        """This rank's parts of each parameter."""
        found: list[list[Span]] = [[] for _ in self.places]
        for bucket in self.buckets:
            for segment in bucket.segments:
                found[segment.param].append(segment)
        return found

    @cached_property
    def rows(self) -> Rows:
        return Rows([segment for bucket in self.buckets for segment in bucket.segments])

    def lengths(self, *, whole: bool) -> list[int]:
        """Of each block, or of this rank's shares of it."""
        return [block.size if whole else block.size // self.ranks for block in self.blocks]

    def touched(self, params: np.ndarray) -> list[Bucket]:
        """The buckets that hold a parameter of the mask `params`. Every rank gets the same list."""
        return self.buckets if params.all() else [bucket for bucket in self.buckets if params[bucket.members].any()]

    def owners(self, param: int, first: int, last: int) -> Iterator[tuple[int, Span]]:
        """The ranks that own a parameter's elements from `first` to before `last`, each with a span of its shares."""
        place = self.places[param]
        for bucket in self.buckets_of[place.block]:
            whole, length = bucket.whole, bucket.share.length
            for rank in range(self.ranks):
                origin = whole.start + rank * length
                start, stop = max(place.start + first, origin), min(place.start + last, origin + length)
                if start < stop:
                    local = bucket.share.local + start - origin
                    yield rank, Span(place.block, start, stop - start, local, param, start - place.start)

    def parts(self, span: Span, params: Iterable[int]) -> list[Span]:
        """What these parameters have in a span."""
        found = []
        for place in (self.places[param] for param in params):
            start, stop = max(place.start, span.start), min(place.start + place.length, span.start + span.length)
            if start < stop:
                local = span.local + start - span.start
                found.append(Span(span.block, start, stop - start, local, place.param, start - place.start))
        return found

    def _bucket_size(self, block: Block) -> int:
        return self.capacity if self._split else block.size

    def _place(self, size: int, *, apart: bool) -> None:
        end = self.blocks[-1].size if self.blocks else 0
        start = end + -end % ALIGNMENT
        if apart or not self.blocks or start + size > self.capacity:
            self.blocks.append(Block(len(self.blocks), [], 0))
            start = 0
        self.blocks[-1].params.append(len(self.places))
        self.blocks[-1].size = start + size
        self.places.append(Span(len(self.blocks) - 1, start, size, start, len(self.places)))

    def _bucket(self, whole: Span, params: list[int]) -> Bucket:
        length = whole.length // self.ranks
        share = Span(whole.block, whole.start + self.rank * length, length, whole.start // self.ranks)
        return Bucket(whole, share, self.parts(share, params), np.array(params, np.int64))
