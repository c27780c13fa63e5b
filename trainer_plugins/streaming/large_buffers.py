"""A layer's buffers that are worth streaming, such as rotary tables."""

import sys
from collections.abc import Iterator

from paddle.nn import Layer

from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import interception

_LARGE_BYTES = 16 << 10


def opened(layer: Layer) -> Iterator[Tensor]:
    """Replaces each large buffer that is on the device and the layer's alone by an object that can have a keeper."""
    for name in list(layer._buffers):
        buffer = dict.__getitem__(layer._buffers, name)
        if not isinstance(buffer, Tensor) or interception.keeper_of(buffer) or not buffer.is_dense():
            continue
        is_shared = sys.getrefcount(buffer) > 3 or references.is_shared(buffer) or not buffer.stop_gradient
        is_large = tensors.has_memory(buffer) and buffer.ndim > 1 and tensors.size(buffer) >= _LARGE_BYTES
        if is_large and not is_shared and not tensors.on_host(buffer):
            twin = layer._buffers[name] = tensors.opened(tensors.alias(buffer))
            twin.name, twin.persistable, twin.stop_gradient = buffer.name, buffer.persistable, True
            yield twin
