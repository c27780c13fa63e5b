"""Stands in for the logits between a stock model's output layer and its cross-entropy.

Note [Lazy logits]
Models differ in how they shift, mask and average. All that is left to their own code, which gets this object in place
of a tensor. It notes what is done to it: casts, and changes to the axes of the tokens. When it reaches Paddle's
`cross_entropy`, that gives each token's loss, computed in pieces. Any other method computes the whole logits. But no
operator of Paddle's can take the object, so it is only given to code that is known to call none (`families.py`).
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import paddle

from trainer_plugins.compat.paddle import modes
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.converters.token_losses import Logits
from trainer_plugins.foundation.patches import Patches


class LazyLogits:
    def __init__(self, source: Logits, rows: np.ndarray | None = None, casts: tuple[object, ...] = ()) -> None:
        """`rows` has the shape of the logits without their last axis, and says which token each stands for."""
        tokens = source.hidden.shape[:-1]
        self._source, self._casts = source, casts
        self._rows = np.arange(np.prod(tokens, dtype=np.int64)).reshape(tokens) if rows is None else rows
        self.shape = [*self._rows.shape, source.words]

    @cached_property
    def whole(self) -> Tensor:
        logits = self._source.whole()
        if not np.array_equal(self._rows, np.arange(np.prod(logits.shape[:-1])).reshape(logits.shape[:-1])):
            rows = paddle.to_tensor(self._rows.reshape(-1))
            logits = paddle.gather(logits.reshape([-1, logits.shape[-1]]), rows).reshape(self.shape)
        return self._cast(logits)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.whole, name)

    def dim(self) -> int:
        return len(self.shape)

    def astype(self, dtype: object) -> "LazyLogits":
        return LazyLogits(self._source, self._rows, (*self._casts, dtype))

    cast = astype

    def reshape(self, shape: Sequence[int]) -> "LazyLogits | Tensor":
        if shape[-1] != self.shape[-1] or 0 in shape:
            return self.whole.reshape(shape)
        return LazyLogits(self._source, self._rows.reshape(shape[:-1]), self._casts)

    def cross_entropy(self, original: Callable[..., Tensor], label: Tensor, *args: Any, **options: Any) -> Tensor:
        ignore_index, reduction = options.get("ignore_index", -100), options.get("reduction", "mean")
        usual = {"weight": None, "soft_label": False, "axis": -1, "use_softmax": True, "label_smoothing": 0.0}
        is_usual = all(
            not isinstance(options.get(name), Tensor) and options.get(name, v) == v for name, v in usual.items()
        )
        if args or not is_usual or list(label.shape) not in (self.shape[:-1], [*self.shape[:-1], 1]):
            return original(self.whole, label, *args, **options)

        def loss(logits: Tensor, labels: Tensor) -> Tensor:
            return original(self._cast(logits), labels, ignore_index=ignore_index, reduction="none").reshape([-1])

        losses = self._source.losses(self._rows.reshape(-1), label, ignore_index, loss, is_cross_entropy=True)
        if reduction == "none":
            return modes.without_casts(losses.reshape, label.shape)
        count = max(1, int((label != ignore_index).sum())) if reduction == "mean" else 1
        return losses.sum() / count

    def _cast(self, logits: Tensor) -> Tensor:
        for dtype in self._casts:
            logits = logits.astype(dtype)
        return logits


def let_functions_take_them(patches: Patches) -> None:
    """Until `patches` are undone."""

    def cross_entropy(original: Callable[..., Tensor], input: Any, label: Tensor, *args: Any, **options: Any) -> Tensor:
        if isinstance(input, LazyLogits):
            return input.cross_entropy(original, label, *args, **options)
        return original(input, label, *args, **options)

    patches.wrap(paddle.nn.functional, "cross_entropy", cross_entropy)
