"""Lets a `PyLayer` of ours run again in a retained graph.

Paddle's node gives up its context after one backward pass, and a second pass crashes the process.
"""

import ctypes
import sys

from paddle.autograd import PyLayerContext

from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle.tensors import Tensor

_SEARCHED_WORDS = 256  # the search ends at the context, which is inside the node


def make_repeatable(output: Tensor, context: PyLayerContext) -> None:
    """The node runs its output's hooks before it turns to its context, so a hook can give that back."""
    node, size = _address_of_node(output), ctypes.sizeof(ctypes.c_void_p)
    words = (ctypes.c_void_p.from_address(node + size * index) for index in range(_SEARCHED_WORDS))
    place = next((word for word in words if word.value == id(context)), None)
    if place is None:
        raise versions.missing("the place of a PyLayer's context")

    def give_back(_: Tensor) -> None:
        if not place.value:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
            place.value = id(context)

    output.register_hook(give_back)


def _address_of_node(output: Tensor) -> int:
    """`grad_fn` comes with one reference too many, which would keep the node, and all that it leads to, for good."""
    node = output.grad_fn
    if sys.getrefcount(node) == 3:  # the name's, the argument's, and that one
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node.node_ptr()
