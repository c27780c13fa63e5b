"""Tensors that have no values for a while, in a form in which every operator raises an error.

With no memory at all, `other.copy_(tensor)` silently does nothing. With too little, a transposed view reads past its
end. So an absent tensor has an empty allocation and an impossible shape, and its class answers with the true one.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import repeat
from operator import attrgetter

import numpy as np
import paddle
from paddle import Tensor

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import NO_SHAPE, stored_shape
from trainer_plugins.foundation import dtypes

_SHAPE = "_trainer_plugins_shape"
_BLANK = "_trainer_plugins_blank"
_dtype_of = attrgetter("dtype")
_own_place = Tensor.place.__get__


@cache
def _nothing(dtype: object) -> Tensor:
    return tensors.from_array(np.empty(0, dtypes.stored(tensors.dtype_name(dtype))))


def make_absent(tensor: Tensor) -> None:
    """The tensor has to have a `ValueKeeper`."""
    note_shape(tensor)
    if Tensor.is_dist(tensor):
        Tensor.get_tensor(tensor)._clear()
    else:
        make_absent_again([tensor])


def make_absent_again(values: Sequence[Tensor]) -> None:
    """The same for many whose shapes are noted, with no Python for each. Nor can Ctrl-C leave one half done."""
    if any(map(Tensor.is_dist, values)):
        for tensor in values:
            make_absent(tensor)
        return
    dense, nothing = (
        list(map(Tensor.get_tensor, values)),
        list(map(Tensor.get_tensor, map(_nothing, map(_dtype_of, values)))),
    )
    kind = type(dense[0])
    list(zip(map(kind._share_data_with, dense, nothing), map(kind._set_dims, dense, repeat(NO_SHAPE)), strict=True))


def note_shape(tensor: Tensor) -> None:
    vars(tensor)[_SHAPE] = tensor.shape


def are_absent(values: Sequence[Tensor]) -> bool:
    """True is certain. After False, ask `is_absent` of each."""
    return not any(map(Tensor.is_dist, values)) and all(
        map(Tensor._is_shared_buffer_with, values, map(_nothing, map(_dtype_of, values)))
    )


def is_absent(tensor: Tensor) -> bool:
    """Not if other code has since given it memory, as an initializer does."""
    if Tensor.is_dist(tensor):
        return not Tensor._is_initialized(tensor)
    if stored_shape(tensor) != NO_SHAPE:
        return False
    if Tensor._is_shared_buffer_with(tensor, _nothing(tensor.dtype)):
        return True
    Tensor.get_tensor(tensor)._set_dims(list(vars(tensor)[_SHAPE]))  # `_share_buffer_to` leaves the shape alone
    return False


def is_cause_of(error: BaseException) -> bool:
    """Whether Paddle's message has the marks of an absent tensor, which it does not name."""
    return any(mark in str(error) for mark in ("memory's size is 0", "size of Holder is not enough", str(NO_SHAPE)))


def forget(tensor: Tensor) -> None:
    vars(tensor).pop(_SHAPE, None)
    set_blank(tensor, blank=False)


def set_blank(tensor: Tensor, *, blank: bool) -> None:
    """A blank tensor was made under `LazyGuard`, and has yet to be initialized."""
    vars(tensor).update({_BLANK: True}) if blank else vars(tensor).pop(_BLANK, None)


def shape(tensor: Tensor) -> list[int]:
    own = stored_shape(tensor)
    return own if own != NO_SHAPE else type(own)(vars(tensor)[_SHAPE])


def _place(tensor: Tensor) -> object:
    return paddle.empty([1]).place if is_absent(tensor) else _own_place(tensor)


def members(base: type[Tensor]) -> dict[str, object]:
    """For a subclass of `base`: what a tensor can say of itself without its values."""
    return {
        "ndim": property(lambda tensor: len(shape(tensor))),
        "place": property(_place),
        "dim": lambda tensor: len(shape(tensor)),
        "ndimension": lambda tensor: len(shape(tensor)),
        "numel": lambda tensor, name=None: paddle.to_tensor(math.prod(shape(tensor)), "int64", place="cpu"),
        "_is_initialized": lambda t: _BLANK not in vars(t) and (is_absent(t) or base._is_initialized(t)),
    }
