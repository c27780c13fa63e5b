"""Squared norms of gradients, taken where the gradients are, with one wait for the device in all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from trainer_plugins import dtypes
from trainer_plugins.compat import gradients, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.kernels.norms import squared_norms
from trainer_plugins.storage.columns import Separate
from trainer_plugins.storage.gradients import SPARSE
from trainer_plugins.storage.link import Link
from trainer_plugins.updates.lane import Lane


def pieces(lane: Lane, kinds: np.ndarray, parts: int = 1) -> list[tuple[int, Tensor]]:
    """Tensors that cover this rank's gradients of a kind of 0 or more, each with its kind. A bucket makes `parts`."""
    column = lane.gradients.column
    if isinstance(column, Separate):
        return [(kinds[param], column.tensors[param]) for param in np.flatnonzero(kinds >= 0)]
    runs = [run for bucket in lane.layout.buckets for run in bucket.runs(kinds, True)]
    longest = -(-lane.layout.largest_share // parts)
    return [(kinds[run.param], column.view(part)) for run in runs for part in run.cut(longest)]


def measure(sums: Sequence[tuple[Lane, np.ndarray]], count: int, flag: Any, link: Link) -> np.ndarray:
    """`count` sums of squares. `sums` says, lane by lane, which one each parameter enters, or holds -1.

    The scaler's overflow `flag` is added to the last sum, so that it is read in the same wait.
    """
    totals = np.zeros(count)
    launched: list[tuple[list[int], Tensor, float]] = []
    if isinstance(flag, Tensor):
        launched.append(([count - 1], tensors.shaped(flag.astype("float32"), [1]), 1.0))
    elif flag:
        totals[-1] = 1
    for lane, into in sums:
        column, table = lane.gradients.column, lane.layout.table
        if into.max() < 0:
            continue
        if column.on_host and column.dtype in dtypes.FLOATS and lane.gradients.form != SPARSE:
            rows = into[table.param]
            squares = squared_norms(column.addresses(table), table.length * (rows >= 0), column.dtype)
            totals += np.bincount(rows.clip(0), squares, count) * lane.gradients.factor**2
            totals[-1] += lane.gradients.unchecked and not np.isfinite(squares).all()
        elif found := pieces(lane, into):
            norms = [gradients.squared_norm(gradient) for _, gradient in found]
            launched.append(
                (
                    [kind for kind, _ in found],
                    paddle.concat(norms) if len(norms) > 1 else norms[0],
                    lane.gradients.factor,
                )
            )
    for (into_each, norms, factor), values in zip(
        launched, _read([norms for _, norms, _ in launched], link), strict=True
    ):
        # The stock clip adds up half-precision norms in half precision.
        totals += dtypes.rounded(np.bincount(into_each, values, count), tensors.dtype_name(norms.dtype)) * factor**2
    return totals


def _read(vectors: list[Tensor], link: Link) -> list[np.ndarray]:
    if not vectors:
        return []
    joined = vectors[0]
    if len(vectors) > 1:
        common = "float64" if any(vector.dtype == paddle.float64 for vector in vectors) else "float32"
        joined = paddle.concat([vector.astype(common) for vector in vectors])
    values = tensors.as_array(link.to_host(joined)).astype(np.float64)
    return np.split(values, np.cumsum([vector.shape[0] for vector in vectors[:-1]], dtype=np.int64))
