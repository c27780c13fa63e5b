"""Whether the ranks hold the same values, found without sending them."""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes
from trainer_plugins.parallel.schedule import Schedule

Fingerprint = list[list[float]]

_STRIDE = 61  # a prime, so that each sum draws on all rows and columns
_PIECE = _STRIDE << 12
_ROUNDINGS = 2
_OF_ZEROS = [[0.0] * _STRIDE] * 2


def fingerprint(values: Tensor) -> Fingerprint:
    """Of a tensor in host memory: sums of its elements, and how far rounding alone could move them."""
    array = tensors.as_array(values)
    sums, sizes = np.zeros(_STRIDE), np.zeros(_STRIDE)
    for start in range(0, len(array), _PIECE):
        part = np.nan_to_num(array[start : start + _PIECE].astype(np.float64), nan=1e30, posinf=1e30, neginf=1e30)
        rows = np.pad(part, (0, -len(part) % _STRIDE)).reshape(-1, _STRIDE)
        sums, sizes = sums + rows.sum(0), sizes + (rows**2).sum(0)
    precision = float(ml_dtypes.finfo(array.dtype).eps) if tensors.dtype_name(values.dtype) in dtypes.FLOATS else 0.0
    return [sums.tolist(), (np.sqrt(sizes + sizes.mean()) * precision * _ROUNDINGS).tolist()]


def is_multiple(found: Fingerprint, of: Fingerprint) -> bool:
    (sums, margins), base = np.array(found), np.array(of[0])
    factor = sums @ base / (base @ base) if base.any() else 0.0
    return bool((abs(sums - factor * base) <= 2 * margins).all())


def check_alike(found: Sequence[Fingerprint], name: str) -> None:
    """Rounding is let pass: a change that each rank makes in its own way and then undoes leaves that much."""
    sums, margins = np.array(found).swapaxes(0, 1)
    if (np.ptp(sums, axis=0) > margins.max(axis=0)).any():
        raise changed_on_some_ranks(name)


class Copies:
    """Tensors of which every rank has the whole, and uses a share. Those in `changed` are compared before that."""

    def __init__(
        self,
        changed: set[int],
        more: Callable[[], set[int]],
        read: Callable[[int], Tensor | None],
        names: Sequence[str],
        schedule: Schedule,
    ) -> None:
        """`more` gives further changed ones, and `read` one of them in host memory."""
        self._more = more
        self._changed, self._read, self._names, self._schedule = changed, read, names, schedule

    def has_edits(self) -> bool:
        self._changed |= self._more()
        return bool(self._changed)

    def commit(self) -> None:
        indices = sorted(set().union(*self._schedule.values(self._changed)))
        self._changed.clear()
        found = map(self._read, indices)
        everyone = self._schedule.values([_OF_ZEROS if values is None else fingerprint(values) for values in found])
        for index, *prints in zip(indices, *everyone, strict=True):
            check_alike(prints, self._names[index])


def changed_on_some_ranks(name: str) -> RuntimeError:
    return RuntimeError(
        f"The ranks differ in {name}: it was changed on some only, or differently on each. Each rank updates "
        "just a share of it, so that cannot be kept. Make the same change on every rank, or train at sharding level 0."
    )
