"""Level 3: gathers each layer's weights for its forward and its backward pass, and drops them after."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle
from paddle.nn import Layer

from trainer_plugins.compat import layers, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.parallel.schedule import Schedule
from trainer_plugins.parallel.sharded_weights import ShardedWeights
from trainer_plugins.patches import Patches

Key = tuple[ShardedWeights, int]  # a block
_READERS = ("numpy", "cpu", "clone", "detach", "astype")  # how code outside the model looks at a listed parameter


def owners(model: Layer) -> dict[int, int]:
    """For each parameter, by `id`, the number of the first layer that uses it. A layer's parameters share blocks."""
    numbered = enumerate(layers.eager_layers(model))
    return {id(param): number for number, layer in reversed(list(numbered)) for param in layers.used_by(layer)}


class Gatherer:
    """A block stays whole while a running layer uses it, and from its layer's output gradient to its own.

    A layer uses its own parameters, and any that it reads as an attribute of another layer. One that is read with no
    layer running, say by the loss, stays whole until the step.
    """

    def __init__(self, model: Layer, sharded: Sequence[ShardedWeights], schedule: Schedule) -> None:
        self._sharded, self._schedule = sharded, schedule
        self._keys = {id(w.params[place.param]): (w, place.block) for w in sharded for place in w.layout.places}
        self._running: list[set[Key]] = []
        self._until_gradient: Counter[Key] = Counter()
        self._until_step: set[Key] = set()
        self._on_host = False
        self._patches = Patches()
        for layer in layers.eager_layers(model):
            own = set(self._blocks(layers.used_by(layer)))
            self._patches.also(layer.register_forward_pre_hook(partial(self._enter, own)).remove)
            self._patches.also(layer.register_forward_post_hook(partial(self._leave, layer is model)).remove)
            if own and not layers.is_compiled(layer):
                self._patches.also(layers.watch_reads(layer, self._read))
        for param in (param for weights in sharded for param in weights.params):
            for name in _READERS:
                self._patches.wrap(param, name, partial(self._read_through, param))
        self._patches.wrap(model, "state_dict", self._state_dict)
        if hasattr(model, "generate"):
            self._patches.wrap(model, "generate", self._generate)

    def gradients_done(self, weights: ShardedWeights, block: int) -> None:
        self._until_gradient.pop((weights, block), None)
        self._drop_unused([(weights, block)])

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Inside, the weights are whole in host memory, and reading one needs no other rank."""
        for weights in self._sharded:
            weights.show_on_host()
        before, self._on_host = self._on_host, True
        try:
            yield
        finally:
            self._on_host = before

    def end_step(self) -> None:
        self._running.clear()
        self._until_gradient.clear()
        self._until_step.clear()
        for weights in self._sharded:
            weights.check()

    def release(self) -> None:
        self._patches.undo()
        self._keys.clear()

    def _blocks(self, values: Iterable[Tensor]) -> list[Key]:
        return [self._keys[id(value)] for value in values if id(value) in self._keys]

    def _enter(self, own: set[Key], layer: Layer, inputs: Any) -> None:
        self._running.append(set())
        for key in sorted(own, key=self._order):
            self._use(key)

    def _leave(self, is_root: bool, layer: Layer, inputs: Any, outputs: Any) -> None:
        used = self._running.pop()
        results = list(layers.tensors_in(vars(outputs) if _is_record(outputs) else outputs))
        for key in self._blocks(results):  # the layer has returned a parameter itself
            self._use(key)
        if used and paddle.is_grad_enabled():
            self._prepare_backward(sorted(used, key=self._order), list(layers.tensors_in(inputs)), results)
        self._drop_unused(used)
        if is_root:
            self._schedule.end_pass()

    def _prepare_backward(self, used: list[Key], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if not outputs:  # they are in an object that we cannot look into
            self._until_step.update(used)
        frozen = [key for key in used if key[0].params[0].stop_gradient]
        sources = [tensor for tensor in inputs if not tensor.stop_gradient and not tensor.is_leaf]
        begun: set[int] = set()  # the outputs that have their gradient
        ended = 0

        def begin(output: int, _: Tensor) -> None:
            nonlocal ended
            first = not begun or output in begun  # a retained graph may run again
            if first:
                begun.clear()
                ended = 0
            begun.add(output)
            if first and self._keys:
                for key in used:
                    self._until_gradient[key] += 1
                    key[0].need(key[1])

        def end(_: Tensor) -> None:  # frozen weights get no gradient: they are done with when the inputs have theirs
            nonlocal ended
            ended += 1
            if begun and ended == len(sources):
                self._until_gradient.subtract(frozen)
                self._drop_unused(frozen)

        for output, tensor in enumerate(outputs):
            if not tensor.stop_gradient and not tensor.is_leaf:
                tensor.register_hook(partial(begin, output))
        for tensor in sources if frozen else ():
            tensor.register_hook(end)

    def _use(self, key: Key) -> None:
        (self._running[-1] if self._running else self._until_step).add(key)
        key[0].need(key[1])

    def _read(self, param: Tensor) -> None:
        for key in () if self._on_host else self._blocks([param]):
            self._use(key)

    def _read_through(self, param: Tensor, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not tensors.has_memory(param):
            self._read(param)
        return original(*args, **kwargs)

    def _state_dict(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.on_host():
            return original(*args, **kwargs)

    def _generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._schedule.end_passes()
        return result

    def _drop_unused(self, keys: Iterable[Key]) -> None:
        for key in keys:
            in_use = self._until_gradient[key] > 0 or key in self._until_step
            if not in_use and not any(key in frame for frame in self._running):
                key[0].drop(key[1])

    def _order(self, key: Key) -> tuple[int, int]:
        return self._sharded.index(key[0]), key[1]


def _is_record(outputs: Any) -> bool:
    return dataclasses.is_dataclass(outputs) and not isinstance(outputs, dict)
