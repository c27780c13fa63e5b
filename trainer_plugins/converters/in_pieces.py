"""Runs a layer that treats each token alike on a few tokens at a time, forward and backward.

Note [A layer in pieces]
The forward pass keeps only the layer's input. The backward pass computes each piece again, takes its gradients, and
adds those of the weights up in fp32. So what the layer makes inside, such as logits, exists for one piece at a time.

For a loss, computing again would add a third to the products. But its gradient is nearly always one number for all
tokens, such as 1 / 900 for the mean of 900. So the forward pass can *anticipate*: it takes each piece's gradients at
once, as if that number were 1. The backward pass only multiplies them, or else falls back on computing again.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.autograd import PyLayer, PyLayerContext
from paddle.nn import Layer

from trainer_plugins.compat.native import py_layers
from trainer_plugins.compat.paddle import generators, grads, modes, tensors
from trainer_plugins.compat.paddle.ambient import Ambient, Casts
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.converters.shadows import shadow_of
from trainer_plugins.hooks import backward, hook_errors, saved_hooks


class Gradients(NamedTuple):
    of_input: Tensor | None
    of_weights: list[Tensor | None]  # in fp32


@dataclass(kw_only=True)
class Work:
    """One call of a layer on an input of shape [tokens, width]."""

    layer: Layer
    tokens: int  # of a piece
    options: Mapping[str, Any] = field(default_factory=dict)  # the call's other arguments
    # Makes the result of a piece from the layer's output, of shape [tokens, width], and the number of its first token.
    finish: Callable[[Tensor, int], Tensor] = lambda outputs, first: outputs
    casts: Casts = field(default_factory=Casts.now)
    # To anticipate: from the results and their gradient, the one number for all tokens, or None if they differ.
    common_gradient: Callable[[Tensor, Tensor], float | None] | None = None

    def run(self, x: Tensor) -> Tensor:
        """See Note [A layer in pieces]."""
        is_trained, contexts = modes.has_gradients(), list[PyLayerContext]()
        trained = [param for param in self.layer.parameters() if is_trained and not param.stop_gradient]
        if not (trained or (is_trained and not x.stop_gradient)):
            return self.sweep(x, [], None, for_input=False)[0]
        backward.watch()
        result = _Pieces.apply(_Pass(self, trained, contexts.append, for_input=not x.stop_gradient), x, *trained)
        py_layers.make_repeatable(result, contexts.pop())
        return result

    def obstacle(self, x: Tensor) -> str | None:
        """Why pieces would give another result. It tries two tokens, of which one is NaN: that spreads if they mix."""
        own = generators.Generators()
        before, sample = own.states(), paddle.concat([paddle.full([1, x.shape[1]], v, x.dtype) for v in (1, np.nan)])
        with _apart(has_gradients=True):
            result = self._piece(shadow_of(self.layer, [])[0], sample, 0)
        if not generators.are_equal(before, own.states()):
            own.set(before)
            return "draws random numbers"
        if not result.stop_gradient:
            return "uses a trained tensor that is no parameter of the layer"
        if result.ndim == 0 or result.shape[0] != 2 or bool(result[0].astype("float32").isnan().any()):
            return "mixes tokens"
        return None

    def sweep(
        self, x: Tensor, trained: list[Tensor], gradient: Tensor | None, *, for_input: bool
    ) -> tuple[Tensor, Gradients]:
        """The results, unless their `gradient` is given, and the gradients that are asked for. Without it, it is 1."""
        count, x = x.shape[0], tensors.contiguous(x)
        results = of_input = None
        sums: list[Tensor | None] = [None] * len(trained)
        with _apart(has_gradients=bool(trained or for_input)):
            shadow, leaves = shadow_of(self.layer, trained)
            for first in range(0, count, self.tokens):
                piece = _rows(x, first, self.tokens)
                piece.stop_gradient = not for_input
                result = self._piece(shadow, piece, first)
                if gradient is None:
                    results = _with_rows(results, count, first, result)
                if trained or for_input:
                    own = None if gradient is None else _rows(gradient, first, self.tokens)
                    found = paddle.grad(result, [*leaves, *[piece] * for_input], own, allow_unused=True)
                    del result
                    if for_input:
                        of_input = _with_rows(of_input, count, first, found.pop())
                    while found:
                        if (values := found.pop()) is not None:
                            sums[len(found)] = grads.summed(sums[len(found)], tensors.contiguous(values))
                        del values
        return results, Gradients(of_input, sums)

    def _piece(self, shadow: Layer, piece: Tensor, first: int) -> Tensor:
        batch = piece.unsqueeze(0)
        with self.casts.applied():
            outputs = shadow(batch, **self.options)
        return self.finish(outputs.squeeze(0), first)


class _Pass:
    """What the backward pass of one call needs."""

    def __init__(
        self, work: Work, trained: list[Tensor], on_context: Callable[[PyLayerContext], None], *, for_input: bool
    ) -> None:
        self._work, self._trained, self._on_context, self._for_input = work, trained, on_context, for_input
        self._anticipated: tuple[Tensor, Gradients] | None = None

    def forward(self, context: PyLayerContext, x: Tensor) -> Tensor:
        self._on_context(context)
        context.save_for_backward(x)
        if self._work.common_gradient is None:
            return self._work.sweep(x, [], None, for_input=False)[0]
        self._anticipated = self._work.sweep(x, self._trained, None, for_input=self._for_input)
        return self._anticipated[0].clone()

    def backward(self, context: PyLayerContext, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if backward.is_creating_graph():
            raise RuntimeError(
                f"{type(self._work.layer).__name__} has run in pieces of tokens, whose gradients cannot be "
                "differentiated again. With create_graph, use shorter batches, or train without "
                "--offload_activations and --offload_auto."
            )
        gradient = tensors.contiguous(gradient)
        of_input, sums = self._from_anticipated(gradient) or self._computed_again(context, gradient)
        for number, param in enumerate(self._trained):
            total = sums[number] if backward.wants(param) else None
            sums[number] = None if total is None else modes.without_casts(total.astype, param.dtype)
        return of_input, *sums

    def _computed_again(self, context: PyLayerContext, gradient: Tensor) -> Gradients:
        (x,) = context.saved_tensor()
        return self._work.sweep(x, self._trained, gradient, for_input=self._for_input)[1]

    def _from_anticipated(self, gradient: Tensor) -> Gradients | None:
        if not (self._anticipated and self._work.common_gradient):
            return None
        (results, (of_input, sums)), self._anticipated = self._anticipated, None
        # Each token's input has a gradient of its own. Only the weights' are mixed.
        if (factor := self._work.common_gradient(results, gradient) if self._trained else 1.0) is None:
            return None
        with _apart(has_gradients=False):
            for first in range(0, gradient.shape[0], self._work.tokens) if of_input is not None else ():
                part, factors = (_rows(values, first, self._work.tokens) for values in (of_input, gradient))
                part.copy_((part.astype(factors.dtype) * factors.unsqueeze(1)).astype(part.dtype), False)
            return Gradients(of_input, [None if total is None else grads.scaled(total, factor) for total in sums])


class _Pieces(PyLayer):
    @staticmethod
    def forward(context: PyLayerContext, own: _Pass, x: Tensor, *trained: Tensor) -> Tensor:
        context.go_back = hook_errors.noting(own.backward)
        return own.forward(context, x)

    @staticmethod
    def backward(context: PyLayerContext, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.go_back(context, gradient)


@contextmanager
def _apart(*, has_gradients: bool) -> Iterator[None]:
    """Inside, nothing is cast, and no hook of the surrounding pass sees what is saved or that a pass ends."""
    outside, taken = Ambient.now(), (saved_hooks.set_aside(), backward.set_aside())
    try:
        modes.set_gradients(has_gradients)
        outside.casts.without().restore()
        yield
    finally:
        outside.restore()
        for put_back in taken:
            put_back()


def _rows(values: Tensor, first: int, most: int) -> Tensor:
    """A view, outside any graph."""
    count, *others = values.shape
    width, length = tensors.count(values) // count, min(most, count - first)
    return tensors.view(values, first * width, length * width, [length, *others])


def _with_rows(whole: Tensor | None, count: int, first: int, piece: Tensor) -> Tensor:
    whole = paddle.empty([count, *piece.shape[1:]], piece.dtype) if whole is None else whole
    _rows(whole, first, piece.shape[0]).copy_(tensors.contiguous(piece), False)
    return whole
