"""Tells whether many parameters' values, or their gradients, are still where they were.

Note [Replaced tensors]
A flat step updates a buffer of which the weights and gradients are views. Other code can give any of them new memory,
and the step would then update values that nobody reads. No hook can report that: in `other._share_buffer_to(param)`,
or as an operator's output, the parameter is only an argument of Paddle's C++. So each step compares every tensor's
address with the one that it expects, and copies a stray tensor's values back into the buffer.

Asking Paddle takes 0.56 ms for the weights and gradients of 448 parameters, even through `map`, which is a fifth of
their step. The compiled loop here follows Paddle's pointers instead, in less than a quarter of that time. It only says
whether all is as expected. If not, the caller asks Paddle what has changed.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from numba import types
from numba.extending import intrinsic, overload

from trainer_plugins.compat.native import references, self_tests
from trainer_plugins.compat.native.self_tests import HEADER, WORD, offset_of, require
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.kernels.threads import kernel

_AUTOGRAD = 2 * WORD  # a tensor begins with two shared pointers: to its values, and to its record in autograd
_GRADIENT = WORD  # in that record, after its table of methods
_SAMPLE_START = 1237  # a number that no other field is likely to hold


class _Layout(NamedTuple):
    """Offsets in bytes, except for the first."""

    dense_methods: int  # the first word of every dense tensor
    allocation: int  # in a dense tensor
    start: int  # in a dense tensor: where in its allocation it begins
    data: int  # in an allocation
    is_frozen: int  # in the record in autograd


class ExpectedAddresses:
    """Where each parameter's values or gradient should be. 0 stands for no gradient, as on a frozen parameter."""

    def __init__(self, params: Sequence[Tensor], *, of_gradients: bool) -> None:
        self._params, self._of_gradients = list(params), of_gradients  # the loop needs them alive
        self._objects, self._layout = _objects(params), _tested_layout()
        self._addresses: np.ndarray | None = None

    def set(self, addresses: Sequence[int] | np.ndarray) -> None:
        self._addresses = np.array(addresses, np.int64)

    def forget(self) -> None:
        self._addresses = None

    def hold(self) -> bool:
        """Whether every tensor is at its address. It is never true of one that is distributed or sparse."""
        addresses = self._addresses
        return addresses is not None and _are_at(self._objects, addresses, self._layout, self._of_gradients)


def _objects(params: Sequence[Tensor]) -> np.ndarray:
    return np.array(list(map(id, params)), np.int64) + HEADER


def _word(address: int) -> int:
    """In Python, which only the self-test runs, a read that cannot crash. In compiled code, a plain load."""
    return self_tests.word(address)


@intrinsic
def _load(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], args[0].type.as_pointer()), align=1)

    return types.int64(types.int64), emit


@overload(_word)
def _compiled_word(address: Any) -> Any:
    def word(address: Any) -> Any:
        return _load(address)

    return word


@kernel(keeps_gil=True)  # so that no Python thread frees what it is reading
def _are_at(objects: np.ndarray, addresses: np.ndarray, layout: np.ndarray, of_gradients: bool) -> bool:
    dense_methods, allocation, start, data, is_frozen = layout
    for index, tensor in enumerate(objects):
        if of_gradients:
            record = _word(tensor + _AUTOGRAD)
            tensor = _word(record + _GRADIENT) if record and not _word(record + is_frozen) & 0xFF else 0
        dense = _word(tensor) if tensor else 0
        if dense and _word(dense) != dense_methods:
            return False
        memory = _word(dense + allocation) if dense else 0
        if addresses[index] != (_word(memory + data) + _word(dense + start) if memory else 0):
            return False
    return True


@cache
def _tested_layout() -> np.ndarray:
    """See Note [Self-tests]."""
    with self_tests.testing("read the addresses of tensors for a flat step"), paddle.no_grad():
        whole = tensors.from_array(np.zeros(4096, np.float32))
        samples = trained, frozen, cleared, _unused = [tensors.view(whole, _SAMPLE_START + n, 1) for n in range(4)]
        for index, sample in enumerate(samples):
            sample.stop_gradient = False
            if index < 3:
                sample._copy_gradient_from(tensors.view(whole, 8 + index, 1))
        cleared.clear_gradient(False)
        layout = np.array(_find_layout(whole, trained, frozen), np.int64)
        values, gradients = [sample.data_ptr() for sample in samples], [trained.grad.data_ptr(), 0, 0, 0]
        for are_at in (_are_at.py_func, _are_at):
            for right, of_gradients in ((np.array(values), False), (np.array(gradients), True)):
                require(are_at(_objects(samples), right, layout, of_gradients), "it reads a wrong address")
                require(not are_at(_objects(samples), right + 4, layout, of_gradients), "it misses a change")
    return layout


def _find_layout(whole: Tensor, view: Tensor, other: Tensor) -> _Layout:
    """`view` begins at _SAMPLE_START in `whole`. This freezes `other`, and watches which byte that changes."""
    record = _word(id(other) + HEADER + _AUTOGRAD)
    before = self_tests.read(record, 8 * WORD)
    other.stop_gradient = True
    changed = [offset for offset, byte in enumerate(self_tests.read(record, 8 * WORD)) if byte != before[offset]]
    require(len(changed) == 1, "stop_gradient is not where expected")
    dense, allocation = references.native(view), references.MEMORY_POINTER
    return _Layout(
        dense_methods=_word(dense),
        allocation=allocation,
        start=offset_of(_SAMPLE_START * view.element_size(), dense, allocation // WORD, "a view's offset"),
        data=offset_of(whole.data_ptr(), _word(dense + allocation), 4, "an allocation's address"),
        is_frozen=changed[0],
    )
