"""How many owners a tensor and its memory have. Paddle counts them in C++ shared pointers, and does not tell.

The two pointers' places are found by watching a tensor as it is made and cleared, so no layout is written in.
"""

import ctypes

from paddle import Tensor

from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle import tensors

_WORD = ctypes.sizeof(ctypes.c_void_p)
_SEARCHED_WORDS = 32  # of a DenseTensor, which is at least as long


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def native(wrapper: object) -> int:
    """The C++ object behind one of Paddle's Python objects. For a `Tensor` that is its `DenseTensor`."""
    return ctypes.c_size_t.from_address(id(wrapper) + object.__basicsize__).value


def _owners(pointer: int) -> int:
    """A shared pointer is the address of its object and that of its counts, which follow a table of methods."""
    counts = ctypes.c_size_t.from_address(pointer + _WORD).value
    return ctypes.c_int32.from_address(counts + _WORD).value if counts else 0


def _find_memory_pointer() -> int:
    tensor = tensors.host_scalar()
    dense = tensor.get_tensor()
    if native(tensor) == native(dense):
        view = tensors.flat(tensor)
        before = [_word(native(dense) + _WORD * index) for index in range(_SEARCHED_WORDS)]
        dense._clear()
        cleared = [_WORD * index for index, word in enumerate(before) if word != _word(native(dense) + _WORD * index)]
        if len(cleared) == 2 and _owners(native(view) + cleared[0]) == 1:
            return cleared[0]
    raise versions.missing("a tensor's count of the owners of its memory")


MEMORY_POINTER = _find_memory_pointer()


def owners_of_tensor(tensor: Tensor) -> int:
    """The Python objects that stand for this very tensor, and the nodes of gradient graphs that have saved it."""
    return _owners(id(tensor) + object.__basicsize__)


def owners_of_memory(tensor: Tensor) -> int:
    """The dense tensors over the same allocation, this one included."""
    return _owners(native(tensor) + MEMORY_POINTER)


def is_viewed(tensor: Tensor) -> bool:
    """Whether another dense tensor lies in the same memory."""
    return tensor.is_dense() and tensors.has_memory(tensor) and owners_of_memory(tensor) > 1


def is_shared(tensor: Tensor) -> bool:
    """Whether anything but this one Python object refers to the tensor's values."""
    return owners_of_tensor(tensor) > 1 or (tensor.is_dense() and owners_of_memory(tensor) > 1)
