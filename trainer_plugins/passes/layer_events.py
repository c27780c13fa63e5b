"""The events of a model's forward and backward passes, layer by layer."""

import dataclasses
import sys
from collections.abc import Iterator
from functools import partial
from typing import Protocol

from paddle.nn import Layer

from trainer_plugins.compat import backward, layer_hooks, layers
from trainer_plugins.compat.callers import Caller
from trainer_plugins.compat.hook_errors import noting
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.patches import Patches


class BackwardListener(Protocol):
    """Hears of the backward pass through one call of a layer. A retained graph may run several times."""

    wants_end: bool

    def begin(self) -> None:
        """The first of the layer's outputs has its gradient."""

    def end(self) -> None:
        """All of the layer's inputs have theirs. A layer whose inputs need none never hears this."""


class PassListener(Protocol):
    def before_layer(self, layer: Layer, call: Caller) -> None:
        """If `call` ends with no `after_layer`, the layer has raised an exception."""

    def after_layer(self, layer: Layer, outputs: list[Tensor]) -> BackwardListener | None: ...


def listen(layer: Layer, listener: PassListener, patches: Patches) -> None:
    backward.watch()

    def before(layer: Layer, inputs: object) -> None:
        listener.before_layer(layer, Caller(layer, sys._getframe(1)))

    def after(layer: Layer, inputs: object, outputs: object) -> None:
        is_record = not isinstance(outputs, Tensor | dict) and dataclasses.is_dataclass(outputs)
        results = list(layers.tensors_in(vars(outputs) if is_record else outputs))
        if heard := listener.after_layer(layer, results):
            # An auxiliary loss that the layer keeps leads back to its weights as an output does.
            further = [*layers.kept_by(layer), *_in_objects(outputs)]
            _Call(heard, list(layers.tensors_in(inputs)), [*results, *further])

    layer_hooks.before_forward(layer, before, patches)
    layer_hooks.after_forward(layer, after, patches)


class _Call:
    """Turns the gradients of one call's outputs and inputs into a beginning and an end."""

    def __init__(self, listener: BackwardListener, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._listener = listener
        self._begun: set[int] = set()  # the outputs that have their gradient
        self._is_pass_over = False
        sources = [tensor for tensor in inputs if _is_computed(tensor)] if listener.wants_end else []
        self._sources, self._ended = len(sources), 0
        computed = {id(tensor): tensor for tensor in outputs if _is_computed(tensor)}
        self._has_several = len(computed) > 1
        for number, tensor in enumerate(computed.values()):
            tensor.register_hook(partial(self._on_output, number))
        for tensor in sources:
            tensor.register_hook(self._on_input)

    @noting
    def _on_output(self, number: int, _: Tensor) -> None:
        if not self._begun or number in self._begun or self._is_pass_over:
            self._begun, self._ended, self._is_pass_over = set(), 0, False
            if self._has_several:  # the next pass may come by another output
                backward.at_end(self._end_pass)
            self._listener.begin()
        self._begun.add(number)

    def _end_pass(self) -> None:
        self._is_pass_over = True

    @noting
    def _on_input(self, _: Tensor) -> None:
        self._ended += 1
        if self._begun and self._ended == self._sources:
            self._listener.end()


def _in_objects(outputs: object) -> Iterator[Tensor]:
    """The tensors of returned objects, such as a distribution."""
    outputs = list(outputs.values()) if isinstance(outputs, dict) else outputs
    for output in outputs if isinstance(outputs, tuple | list) else [outputs]:
        if not isinstance(output, Tensor | Layer):
            yield from layers.tensors_in(getattr(output, "__dict__", None))


def _is_computed(tensor: Tensor) -> bool:
    return not tensor.stop_gradient and not tensor.is_leaf
