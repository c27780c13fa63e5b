"""Squared norms of gradients, taken where the gradients are, with one wait for the device in all."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import paddle

from trainer_plugins.compat.paddle import grads, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes
from trainer_plugins.kernels.norm_loop import squared_norms
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.specs import SPARSE
from trainer_plugins.updates.lane import Lane

NO_SUM = -1  # in place of a sum's number, for a parameter that enters none


class Totals(NamedTuple):
    squares: np.ndarray  # by the sum's number
    overflow: bool


class Summands:
    """The gradients of one lane that enter sums. See Note [Numbered sums]."""

    def __init__(self, lane: Lane, into: np.ndarray) -> None:
        self.lane, self.into = lane, into  # the number of each parameter's sum, or NO_SUM

    @cached_property
    def by_row(self) -> tuple[np.ndarray, np.ndarray]:
        """For the host's kernel: each row's sum, and its length. A row that enters none has no length."""
        rows = self.lane.layout.rows
        into = self.into[rows.param]
        return into.clip(0), rows.length * (into != NO_SUM)


class _Launched(NamedTuple):
    norms: Tensor
    into: list[int]  # the sum that each of them enters
    factor: float


def pieces(lane: Lane, kinds: np.ndarray, parts: int = 1) -> Iterator[tuple[int, Tensor]]:
    """Tensors that cover this rank's gradients of the parameters whose kind is 0 or more, each with its kind.

    Neighbours of one kind in a flat buffer make one tensor, of at most a bucket's length divided by `parts`.
    """
    column = lane.gradients.column
    if column.tensors is not None:
        return ((kinds[param], column.tensors[param]) for param in np.flatnonzero(kinds >= 0))
    runs = [run for bucket in lane.layout.buckets for run in bucket.runs(kinds, joined=True)]
    longest = -(-lane.layout.largest_share // parts)
    return ((kinds[run.param], column.view(part)) for run in runs for part in run.cut(longest))


def measure(summands: Sequence[Summands], count: int, flag: Tensor | bool | None, link: Link) -> Totals:
    """This rank's part of `count` sums of squares. The loss scaler's overflow `flag` is read in the same wait."""
    squares, overflow = np.zeros(count), False
    launched: list[_Launched] = []
    for of_lane in summands:
        lane, into = of_lane.lane, of_lane.into
        column, scale = lane.gradients.column, lane.gradients.scale
        if column.on_host and column.dtype in dtypes.FLOATS and lane.traits.gradient != SPARSE:
            sums, lengths = of_lane.by_row
            found = _squares_of_rows(lane, lengths)
            squares += np.bincount(sums, found, count) * scale.factor**2
            overflow |= scale.unchecked and not np.isfinite(found).all()
        elif parts := [(kind, grads.squared_norm(gradient)) for kind, gradient in pieces(lane, into)]:
            norms = [norm for _, norm in parts]
            joined = paddle.concat(norms) if len(norms) > 1 else norms[0]
            launched.append(_Launched(joined, [kind for kind, _ in parts], scale.factor))
    flags = [tensors.shaped(flag.astype("float32"), [1])] if isinstance(flag, Tensor) else []
    read = _read([*(one.norms for one in launched), *flags], link)
    overflow |= bool(read.pop() if flags else flag)
    for one, values in zip(launched, read, strict=True):
        # The stock clip adds up half-precision norms in half precision.
        total = dtypes.rounded(np.bincount(one.into, values, count), tensors.dtype_name(one.norms.dtype))
        squares += total * one.factor**2
    return Totals(squares, overflow)


def _squares_of_rows(lane: Lane, lengths: np.ndarray) -> np.ndarray:
    """On the host. Rows that were measured as they arrived there are not read again."""
    column, known = lane.gradients.column, lane.gradients.known_squares()
    addresses = column.addresses(lane.layout.rows)
    if known is None:
        return squared_norms(addresses, lengths, column.dtype)
    is_known = (lengths > 0) & ~np.isnan(known)
    return np.where(is_known, known, squared_norms(addresses, lengths * ~is_known, column.dtype))


def _read(vectors: list[Tensor], link: Link) -> list[np.ndarray]:
    if not vectors:
        return []
    joined = vectors[0]
    if len(vectors) > 1:
        common = "float64" if any(vector.dtype == paddle.float64 for vector in vectors) else "float32"
        joined = paddle.concat([vector.astype(common) for vector in vectors])
    values = tensors.as_array(link.to_host(joined)).astype(np.float64)
    return np.split(values, np.cumsum([vector.shape[0] for vector in vectors[:-1]], dtype=np.int64))
