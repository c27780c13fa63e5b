"""A layer's tensors that are no parameters, such as rotary tables."""

import sys
from collections.abc import Iterator

from paddle.nn import Layer

from trainer_plugins.compat import interception, references, tensors
from trainer_plugins.compat.tensors import Tensor


def own(layer: Layer) -> list[Tensor]:
    return [buffer for buffer in dict.values(layer._buffers) if isinstance(buffer, Tensor)]


def of(model: Layer) -> list[Tensor]:
    return [buffer for layer in model.sublayers(include_self=True) for buffer in own(layer)]


def open_large(layer: Layer, size: int) -> Iterator[Tensor]:
    """Replaces each large one that is on the device and the layer's alone by an object that can have a keeper."""
    for name in list(layer._buffers):
        buffer = dict.__getitem__(layer._buffers, name)
        if not isinstance(buffer, Tensor) or interception.keeper_of(buffer) or not buffer.is_dense():
            continue
        is_shared = sys.getrefcount(buffer) > 3 or references.is_shared(buffer) or not buffer.stop_gradient
        is_large = tensors.has_memory(buffer) and buffer.ndim > 1 and tensors.size(buffer) >= size
        if is_large and not is_shared and not tensors.on_host(buffer):
            twin = layer._buffers[name] = tensors.opened(tensors.alias(buffer))
            twin.name, twin.persistable, twin.stop_gradient = buffer.name, buffer.persistable, True
            yield twin
