"""Follows Paddle's pointers from many tensors to their data. `compat/native/addresses.py` finds the offsets."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from trainer_plugins.kernels.threads import kernel

ABSENT, NOT_DENSE = 0, -1


class Offsets(NamedTuple):
    """In bytes, except for the first."""

    dense_methods: int  # the first word of every dense tensor
    allocation: int  # in a dense tensor
    start: int  # in a dense tensor: where in its allocation it begins
    data: int  # in an allocation
    autograd: int  # in a tensor
    gradient: int  # in what that points to
    is_frozen: int  # in the same


@intrinsic
def _word(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], args[0].type.as_pointer()), align=1)

    return types.int64(types.int64), emit


@kernel()
def data_addresses(tensors: np.ndarray, offsets: tuple[int, ...], of_gradients: bool) -> np.ndarray:
    dense_methods, allocation, start, data, autograd, gradient, is_frozen = offsets
    found = np.full(len(tensors), ABSENT)
    for index, tensor in enumerate(tensors):
        if of_gradients:
            meta = _word(tensor + autograd)
            tensor = _word(meta + gradient) if meta and not _word(meta + is_frozen) & 0xFF else 0
        dense = _word(tensor) if tensor else 0
        if dense and _word(dense) != dense_methods:
            found[index] = NOT_DENSE
        elif dense and _word(dense + allocation):
            found[index] = _word(_word(dense + allocation) + data) + _word(dense + start)
    return found
