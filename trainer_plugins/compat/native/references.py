"""How many owners a tensor and its memory have. Paddle counts them in C++ shared pointers, and does not tell.

The shared pointers' places are found, and the counts confirmed, as this module is imported: see Note [Self-tests].
"""

import ctypes

from paddle import Tensor

from trainer_plugins.compat.native import self_tests
from trainer_plugins.compat.native.self_tests import HEADER, WORD, require
from trainer_plugins.compat.paddle import tensors

_SEARCHED_WORDS = 32  # of a DenseTensor, which is at least as long


def native(wrapper: object) -> int:
    """The C++ object behind one of Paddle's Python objects. For a `Tensor` that is its `DenseTensor`."""
    return ctypes.c_size_t.from_address(id(wrapper) + HEADER).value


def _owners(pointer: int) -> int:
    """A shared pointer is the address of its object and that of its counts, which follow a table of methods."""
    counts = ctypes.c_size_t.from_address(pointer + WORD).value
    return ctypes.c_int32.from_address(counts + WORD).value if counts else 0


def _owners_safely(pointer: int) -> int:
    return self_tests.word(self_tests.word(pointer + WORD) + WORD) & 0xFFFFFFFF


def _tested_memory_pointer() -> int:
    """Where in a DenseTensor the shared pointer to its memory is: the two words that clearing the tensor changes."""
    with self_tests.testing("count the owners of a tensor"):
        tensor = tensors.host_scalar()
        dense, own = tensor.get_tensor(), id(tensor) + HEADER
        require(self_tests.word(own) == native(dense), "a tensor does not begin with its values")
        owners = _owners_safely(own)
        twin = tensors.opened(tensor)
        require(_owners_safely(own) == owners + 1, "a tensor's second handle is not counted")
        del twin
        require(_owners_safely(own) == owners == _owners(own), "a handle that is gone is still counted")

        view = tensors.flat(tensor)
        before = self_tests.words(native(dense), _SEARCHED_WORDS)
        dense._clear()
        after = self_tests.words(native(dense), _SEARCHED_WORDS)
        cleared = [WORD * index for index, word in enumerate(before) if word != after[index]]
        require(len(cleared) == 2, "a tensor's memory is not where expected")
        pointer = native(view) + cleared[0]
        require(_owners_safely(pointer) == 1, "memory with one owner has another count")
        _second = tensors.flat(view)
        require(_owners_safely(pointer) == 2 == _owners(pointer), "a view is not counted")
    return cleared[0]


MEMORY_POINTER = _tested_memory_pointer()


def owners_of_tensor(tensor: Tensor) -> int:
    """The Python objects that stand for this very tensor, and the nodes of gradient graphs that have saved it."""
    return _owners(id(tensor) + HEADER)


def owners_of_memory(tensor: Tensor) -> int:
    """The dense tensors over the same allocation, this one included."""
    return _owners(native(tensor) + MEMORY_POINTER)


def is_viewed(tensor: Tensor) -> bool:
    """Whether another dense tensor lies in the same memory."""
    return tensor.is_dense() and tensors.has_memory(tensor) and owners_of_memory(tensor) > 1


def is_shared(tensor: Tensor) -> bool:
    """Whether anything but this one Python object refers to the tensor's values."""
    return owners_of_tensor(tensor) > 1 or (tensor.is_dense() and owners_of_memory(tensor) > 1)
