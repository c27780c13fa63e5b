"""Runs the MLPs and norms of a model in pieces of tokens, when its layers are too large for the room."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle.nn import Layer

from trainer_plugins.compat.native import py_layers
from trainer_plugins.compat.paddle import ambient, layers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.converters.in_pieces import Work
from trainer_plugins.converters.sizes import Sizes
from trainer_plugins.foundation.log import logger
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import layer_hooks
from trainer_plugins.planning import pieces
from trainer_plugins.runtime import stock_layers

# A stock layer of such a name is a candidate, if it is made of such parts. Each call then tries it on two tokens.
_MLP, _NORM = re.compile(r".*(MLP|Mlp)"), re.compile(r".*(RMSNorm|LayerNorm)")
_PART = re.compile(r".*Linear|Dropout|Identity|.*(LU|Activation)|Silu|Swish|Tanh|Sigmoid")


def cut_when_long(model: Layer, sizes: Sizes, patches: Patches) -> None:
    """Until `patches` are undone."""
    found = layers.eager_layers(model)
    mlps = [layer for layer in found if _MLP.fullmatch(type(layer).__name__) and _has_known_parts(layer)]
    matrices = [param for layer in mlps for param in layer.parameters() if param.ndim == 2]
    if not matrices or not paddle.in_dynamic_mode():
        return
    py_layers.tested_offset()
    cutter = _Cutter(sizes, *sorted(max(matrices, key=tensors.count).shape))
    for layer in (*mlps, *(one for one in found if _NORM.fullmatch(type(one).__name__) and not any(one.children()))):
        patches.wrap(layer, "forward", partial(cutter.forward, layer))
        layer_hooks.keep_copies_plain(layer, patches)


def _has_known_parts(layer: Layer) -> bool:
    return all(_PART.fullmatch(type(part).__name__) for part in layer.sublayers())


class _Cutter:
    def __init__(self, sizes: Sizes, hidden: int, inner: int) -> None:
        self._sizes, self._widths = sizes, (hidden, inner)
        self._said: set[str] = set()

    def forward(self, layer: Layer, original: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        x = inputs[0] if len(inputs) == 1 and not options else None
        if not (isinstance(x, Tensor) and x.ndim > 1 and x.is_dense()):
            return original(*inputs, **options)
        count, sizes = tensors.count(x) // max(1, x.shape[-1]), self._sizes
        tokens = pieces.layer_tokens(*self._widths, x.element_size(), sizes.room)
        longest = tokens if sizes.cuts_all else pieces.longest_whole(*self._widths, x.element_size(), sizes.room)
        if count <= max(longest, tokens) or x.shape[-1] != self._widths[0]:
            return original(x)
        rows, work, name = x.reshape([count, x.shape[-1]]), Work(layer=layer, tokens=tokens), type(layer).__name__
        if obstacle := _obstacle(layer) or work.obstacle(rows):
            self._say(f"--offload_activations: {name} takes all tokens at once, because it {obstacle}.")
            return original(x)
        sizes.has_cut = True
        self._say(f"--offload_activations: {name} runs in pieces of tokens, because a whole layer has too little room.")
        result = work.run(rows)
        return result.reshape([*x.shape[:-1], result.shape[-1]])

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            logger.info(line)


def _obstacle(layer: Layer) -> str | None:
    if not all(map(stock_layers.is_stock, layer.sublayers(include_self=True))):
        return "runs your code or hooks"
    if any(getattr(param, "is_distributed", False) or param.is_dist() for param in layer.parameters()):
        return "is split over ranks"
    return "runs under amp.decorate's master_grad" if ambient.widens_gradients_after_each_pass() else None
