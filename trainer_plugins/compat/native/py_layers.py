"""Lets a `PyLayer` of ours run again in a retained graph.

Note [A PyLayer in a retained graph]
A looked-up embedding gets its gradient through a `PyLayer` (`converters/lookups.py`). Paddle's node for one gives up
its context after the first backward pass, even with `retain_graph=True`, and a second pass crashes the process. The
forward pass cannot know whether a second will come. So without the write below, every embedding would have to come to
the device whole, for Paddle's own operator, in case its graph is retained.

The node runs its output's hooks before it turns to its context. So:
1. the first pass finds the context in place, and the node then drops its reference and clears its pointer;
2. in a later pass, a hook finds the pointer empty, and writes it again, with a new reference for the node to drop.
`paddle.grad` copies the nodes before it runs any, so there all the pointers are written first.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from weakref import WeakSet

import paddle
from paddle.autograd import PyLayer, PyLayerContext

from trainer_plugins.compat.native import self_tests
from trainer_plugins.compat.native.self_tests import require
from trainer_plugins.compat.paddle import modes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor

_SEARCHED_WORDS = 256  # the search ends at the context, which is inside the node
_hooks: WeakSet[Callable[[Tensor | None], None]] = WeakSet()  # each lasts as long as its node


def make_repeatable(output: Tensor, context: PyLayerContext) -> None:
    """`output` is what the layer has returned, and `context` what its `forward` was given."""
    _give_back_context(output, context, tested_offset())


def before_grad() -> None:
    for give_back in list(_hooks):
        give_back(None)


def _give_back_context(output: Tensor, context: PyLayerContext, offset: int) -> None:
    pointer = ctypes.c_void_p.from_address(_address_of_node(output) + offset)

    def give_back(_: Tensor | None) -> None:
        if not pointer.value:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
            pointer.value = id(context)

    Tensor._register_grad_hook(output, give_back)
    _hooks.add(give_back)


def _address_of_node(output: Tensor) -> int:
    """`grad_fn` comes with one reference too many, which would keep the node, and all that it leads to, for good."""
    node = output.grad_fn
    if sys.getrefcount(node) == 3:  # the name's, the argument's, and that one
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node.node_ptr()


class _Sample(PyLayer):
    @staticmethod
    def forward(context: PyLayerContext, x: Tensor, note: Callable[[PyLayerContext], None]) -> Tensor:
        note(context)
        context.passes = 0
        return tensors.host_scalar()

    @staticmethod
    def backward(context: PyLayerContext, gradient: Tensor) -> None:
        context.passes += 1


@cache
def tested_offset() -> int:
    """Of the context in a node. See Note [Self-tests].

    The test runs backward passes, which the hooks of a streamed model would take for its own: call this at set-up.
    """
    had_gradients = modes.has_gradients()
    try:
        modes.set_gradients(True)
        with self_tests.testing("run a looked-up embedding again in a retained graph"):
            return _find_and_test_offset()
    finally:
        modes.set_gradients(had_gradients)


def _find_and_test_offset() -> int:
    x, contexts = tensors.host_scalar(), list[PyLayerContext]()
    x.stop_gradient = False
    output = _Sample.apply(x, contexts.append)
    context, node = contexts.pop(), _address_of_node(output)
    offset = self_tests.offset_of(id(context), node, _SEARCHED_WORDS, "a PyLayer's context")
    seen_by_hook: list[int] = []
    Tensor._register_grad_hook(output, lambda _: seen_by_hook.append(self_tests.word(node + offset)))
    _give_back_context(output, context, offset)

    def references_after_a_pass() -> int:
        paddle.autograd.backward([output], [tensors.host_scalar()], retain_graph=True)
        return sys.getrefcount(context)

    before = sys.getrefcount(context)
    after = references_after_a_pass()
    left = self_tests.word(node + offset)
    require(seen_by_hook == [id(context)], "hooks do not run before the node")
    require((left, before - after) in ((0, 1), (id(context), 0)), "the node does something else with its context")
    require(references_after_a_pass() == after and context.passes == 2, "a second pass goes wrong")
    return offset
