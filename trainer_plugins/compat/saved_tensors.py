"""What the backward pass has saved: Paddle's hooks for it, the layout of such a tensor, and `recompute`.

Only one pair of hooks may be active, and non-reentrant `recompute` uses one. Just before it registers its own, and
before it recomputes, it asks the tracer for the lists of mixed precision. Nothing else tells of those two moments.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import paddle
from paddle.base import core

from trainer_plugins.compat import callers, references, tensors
from trainer_plugins.compat.callers import Caller
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.patches import Patches

Arguments = tuple[object, ...]
_RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"
_FRAMES_BELOW_RECOMPUTE = 6


def set_hooks(pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
    core.eager.register_saved_tensors_hooks(pack, unpack)


def clear_hooks() -> None:
    core.eager.reset_saved_tensors_hooks()


class PackedWeight:
    """A weight as a hook packs it. A node lets go of what it has saved once it has run, but never of what is packed."""

    _spent: ClassVar[Counter[int]] = Counter()  # those that have been read, by their tensor

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._is_spent = weight, False

    def read(self) -> Tensor:
        if not self._is_spent:
            self._is_spent = True
            self._spent[key := references.native(self._weight)] += 1
            weakref.finalize(self, self._spent.subtract, [key])
        return self._weight

    @classmethod
    def waiting_owners(cls, weight: Tensor) -> int:
        """Its owners, without the nodes that have run."""
        return references.owners_of_tensor(weight) - (cls._spent[references.native(weight)] if cls._spent else 0)


def is_shape_only(tensor: Tensor) -> bool:
    """Under `create_graph`, a node saves again what the first node kept only for its shape."""
    if not tensor.is_dense() or Tensor._is_initialized(tensor):
        return False
    return tensors.stored_shape(tensor) != tensors.NO_SHAPE and tensors.count(tensor) > 0


class PackedShape:
    """Paddle wants memory back for such a tensor, although nothing reads it."""

    def __init__(self, tensor: Tensor) -> None:
        self._length, self._dtype = form_of(tensor).stop, tensor.dtype

    def read(self) -> Tensor:
        return paddle.empty([self._length], self._dtype)


def watch_recompute(
    begins: Callable[[Caller, Arguments], None], repeats: Callable[[Arguments], None], patches: Patches
) -> None:
    """Both get the tuple in which non-reentrant `recompute` keeps its function's arguments."""

    def lists(original: Callable[[], object]) -> object:
        frame: Any = callers.outside(sys._getframe())
        if frame.f_code.co_name == "_recompute_without_reentrant":
            begins(Caller(None, frame), frame.f_locals["args"])
        for _ in range(_FRAMES_BELOW_RECOMPUTE):
            if frame and frame.f_code.co_name == "unpack" and frame.f_globals["__name__"] == _RECOMPUTE:
                repeats(frame.f_locals["args"])
            frame = frame and frame.f_back
        return original()

    patches.wrap(paddle.base.framework._dygraph_tracer(), "_get_amp_op_list", lists)


class Form(NamedTuple):
    """Where a tensor lies in its allocation, in elements. Paddle applies this to whatever memory it gets back."""

    start: int
    stop: int
    shape: list[int]
    strides: list[int] | None  # if it is not contiguous


def form_of(tensor: Tensor) -> Form:
    start, shape = tensor.offset // tensor.element_size(), list(tensor.shape)
    if tensor.is_contiguous():
        return Form(start, start + tensors.count(tensor), shape, None)
    strides = list(tensor.strides)
    return Form(start, start + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)), shape, strides)


def run_from(tensor: Tensor, length: int) -> Tensor:
    """Consecutive elements of its allocation from its own first on, whatever its strides."""
    result = tensors.alias(tensors._PLACEHOLDER)
    result.get_tensor()._set_dims([length])
    tensor._unsafe_share_buffer_to(result)
    return result


def in_form(allocation: Tensor, form: Form) -> Tensor:
    if form.strides is None:
        return tensors.view(allocation, form.start, form.stop - form.start, form.shape)
    return tensors.alias(
        paddle.as_strided(allocation, form.shape, form.strides, form.start * allocation.element_size())
    )


def empty(tensor: Tensor) -> None:
    """Takes its memory, until `tensors.share` gives it other."""
    Tensor.get_tensor(tensor)._clear()
