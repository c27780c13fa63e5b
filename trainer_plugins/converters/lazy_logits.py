"""Stands in for the logits between a stock model's output layer and its cross-entropy.

Note [Lazy logits]
Models differ in how they shift, mask and average. All that is left to their own code, which gets this object in place
of a tensor. It notes what is done to it: casts, and changes to the axes of the tokens. When it reaches Paddle's
`cross_entropy`, that gives each token's loss, computed in pieces. Any other method computes the whole logits. But no
operator of Paddle's can take the object, so it is only given to code that is known to call none (`families.py`), or
only functions that have been swapped for the occasion (`lazy_functions.py`).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import paddle

from trainer_plugins.compat.paddle import modes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.converters.deferral import deferring
from trainer_plugins.converters.token_losses import Logits

_USUAL = {"weight": None, "soft_label": False, "axis": -1, "use_softmax": True, "label_smoothing": 0.0}


@dataclass(kw_only=True, eq=False, repr=False)
class LazyLogits:
    source: Logits
    rows: np.ndarray  # has the shape of the logits without their last axis, and says which token each stands for
    given: np.ndarray  # the rows as the output layer gives them
    has_gradients: bool  # when the layer was called. DPO's criterion gets the reference's logits outside `no_grad`
    on_pieces: Callable[[], None]  # hears that a loss has more tokens than one piece
    casts: tuple[object, ...] = ()

    @staticmethod
    def of(source: Logits, on_pieces: Callable[[], None], *, swaps_axes: bool) -> "LazyLogits":
        """With `swaps_axes`, the layer makes [batch, sequence, words] of [sequence, batch, hidden]."""
        tokens = source.hidden.shape[:-1]
        rows = np.arange(np.prod(tokens, dtype=np.int64)).reshape(tokens)
        rows = rows.T if swaps_axes else rows
        return LazyLogits(
            source=source, rows=rows, given=rows, has_gradients=modes.has_gradients(), on_pieces=on_pieces
        )

    @cached_property
    def whole(self) -> Tensor:
        logits = self.source.whole()
        if not np.array_equal(self.rows, self.given):
            places = paddle.to_tensor(np.argsort(self.given, axis=None)[self.rows.reshape(-1)])
            logits = modes.without_casts(paddle.gather, logits.reshape([-1, logits.shape[-1]]), places)
            logits = logits.reshape(self.shape)
        return self._cast(logits)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.whole, name)

    @property
    def shape(self) -> list[int]:
        return [*self.rows.shape, self.source.words]

    @property
    def ndim(self) -> int:
        return self.rows.ndim + 1

    @property
    def dtype(self) -> object:
        return (paddle.empty([1], self.casts[-1]) if self.casts else self.whole).dtype

    def dim(self) -> int:
        return self.ndim

    def astype(self, dtype: object) -> "LazyLogits":
        return replace(self, casts=(*self.casts, dtype))

    cast = astype

    def contiguous(self) -> "LazyLogits":
        return self

    def detach(self) -> "LazyLogits | Tensor":
        return self.whole.detach() if self.has_gradients else self

    def reshape(self, shape: Sequence[int]) -> "LazyLogits | Tensor":
        if shape[-1] != self.source.words or 0 in shape:
            return self.whole.reshape(shape)
        return replace(self, rows=self.rows.reshape(shape[:-1]))

    def transpose(self, perm: Sequence[int]) -> "LazyLogits | Tensor":
        if perm[-1] != self.rows.ndim or min(perm) < 0:
            return self.whole.transpose(perm)
        return replace(self, rows=self.rows.transpose(perm[:-1]))

    def unsqueeze(self, axis: int) -> "LazyLogits | Tensor":
        return replace(self, rows=self.rows[None]) if axis == 0 else self.whole.unsqueeze(axis)

    def gather(self, index: Tensor, axis: int = 0) -> "LazyLogits | Tensor":
        if index.ndim != 1 or not 0 <= axis < self.rows.ndim:
            return self.whole.gather(index, axis)
        return replace(self, rows=self.rows.take(index.numpy(), axis))

    def __getitem__(self, index: Any) -> "LazyLogits | Tensor":
        is_plain = isinstance(index, tuple) and all(one is ... or isinstance(one, slice) for one in index)
        if is_plain and index[-1:] == (slice(None),) and (... in index or len(index) == self.ndim):
            return replace(self, rows=self.rows[index[:-1]])
        return self.whole[index]

    def argmax(self, axis: int | None = None, keepdim: bool = False) -> Tensor:
        if axis != -1 or self._is_one_piece():
            return self.whole.argmax(axis=axis, keepdim=keepdim)
        found: list[Tensor] = []
        self._each_piece(lambda logits: found.append(logits.argmax(axis=-1)))
        return paddle.concat(found).reshape([*self.rows.shape, *[1] * keepdim])

    def on_host(self) -> Tensor:
        """The whole logits, of which the device holds a piece at a time."""
        found: list[np.ndarray] = []
        self._each_piece(lambda logits: found.append(logits.numpy()))
        return tensors.from_array(np.concatenate(found).reshape(self.shape))

    def cross_entropy(self, original: Callable[..., Tensor], label: Tensor, *args: Any, **options: Any) -> Tensor:
        ignore_index, reduction = options.get("ignore_index", -100), options.get("reduction", "mean")
        is_usual = all(
            not isinstance(options.get(name), Tensor) and options.get(name, usual) == usual
            for name, usual in _USUAL.items()
        )
        fits = self.rows.size and list(label.shape) in (self.shape[:-1], [*self.shape[:-1], 1])
        if args or not (is_usual and fits and reduction in ("none", "mean", "sum")):
            return original(self.whole, label, *args, **options)

        def loss(logits: Tensor, labels: Tensor) -> Tensor:
            return original(self._of_piece(logits), labels, ignore_index=ignore_index, reduction="none").reshape([-1])

        if not self._is_one_piece():
            self.on_pieces()
        with self._computing():
            losses = self.source.losses(self.rows.reshape(-1), label, ignore_index, loss, is_cross_entropy=True)
        if reduction == "none":
            return modes.without_casts(losses.reshape, label.shape)
        if reduction == "sum":
            return losses.sum()
        count = int((label.numpy() != ignore_index).sum())
        if count == self.rows.size or _averages_over_ignored(original, ignore_index):
            return losses.mean()
        return (losses.sum(dtype="float32") / max(1, count)).astype(losses.dtype)

    def _is_one_piece(self) -> bool:
        return self.rows.size <= self.source.longest_whole

    def _each_piece(self, each: Callable[[Tensor], None]) -> None:
        with self._computing():
            self.source.in_pieces(self.rows.reshape(-1), lambda logits: each(self._of_piece(logits)))

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with deferring(()), paddle.set_grad_enabled(self.has_gradients and modes.has_gradients()):
            yield

    def _of_piece(self, logits: Tensor) -> Tensor:
        """A layer that swaps its axes gives a piece as [tokens, 1, words]."""
        return self._cast(logits if logits.ndim == 2 else modes.without_casts(logits.reshape, [-1, logits.shape[-1]]))

    def _cast(self, logits: Tensor) -> Tensor:
        for dtype in self.casts:
            logits = logits.astype(dtype)
        return logits


def _averages_over_ignored(cross_entropy: Callable[..., Tensor], ignore_index: int) -> bool:
    """Paddle's mean may count the ignored tokens too, if their label is negative. So this tries one of each kind."""
    labels = paddle.to_tensor([ignore_index, int(ignore_index == 0)])
    return float(cross_entropy(paddle.zeros([2, 2], "float32"), labels, ignore_index=ignore_index)) < 0.75 * np.log(2)


def made_real(value: Any, real: Callable[[LazyLogits], Tensor]) -> Any:
    """`value` may be lazy logits, or have some in its tuples and lists."""
    if type(value) in (tuple, list):
        return type(value)(made_real(one, real) for one in value)
    return real(value) if isinstance(value, LazyLogits) else value
