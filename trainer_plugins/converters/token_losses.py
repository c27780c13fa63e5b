"""The loss of each token, from the hidden states, without all the logits ever existing."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from trainer_plugins.compat.native import py_layers
from trainer_plugins.compat.paddle import ambient, modes, tensors
from trainer_plugins.compat.paddle.ambient import Casts
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.converters.deferral import call_now
from trainer_plugins.converters.in_pieces import Work
from trainer_plugins.converters.sizes import Sizes
from trainer_plugins.hooks import layer_hooks
from trainer_plugins.memory import room
from trainer_plugins.planning import pieces
from trainer_plugins.runtime import waves

Loss = Callable[[Tensor, Tensor], Tensor]  # from logits [tokens, words] and labels [tokens], to one value a token

_HIDDEN_COPIES = 2  # of the tokens that count: their rows of the input, and the gradient of those
_uneven: "weakref.WeakSet[Layer]" = weakref.WeakSet()  # output layers whose tokens have had different gradients


def loss_in_pieces(
    head: Layer,
    hidden: Tensor,
    labels: Tensor,
    loss: Loss | None = None,
    ignore_index: int = -100,
    piece_tokens: int | None = None,
) -> Tensor:
    """The loss of each token, for a `compute_loss` of your own that would not have room for `head(hidden)`.

    The output layer runs on a piece of the tokens at a time, forward and backward. It may be streamed or sharded.

    Example:
        hidden = model.llama(input_ids)[0]
        losses = trainer_plugins.loss_in_pieces(model.lm_head, hidden, labels)
        loss = (losses * weights).sum() / weights.sum()

    Args:
        head: The output layer.
        hidden: Its input, of shape [..., hidden size].
        labels: One for each token, already shifted.
        loss: Gets a piece's logits, [tokens, words], and its labels, and returns a value for each token. The default is
            the cross-entropy in fp32.
        ignore_index: A token with this label is skipped, and its loss is 0.
        piece_tokens: By default it follows the room on the device.

    Returns:
        A tensor of the shape of `labels`.

    Raises:
        ValueError: The shapes do not match, or `head` or `loss` would give another result in pieces.
    """
    if list(labels.shape) != list(hidden.shape[:-1]):
        raise ValueError(f"loss_in_pieces needs labels of shape {list(hidden.shape[:-1])}, not {list(labels.shape)}.")
    if piece_tokens is not None and (type(piece_tokens) is not int or piece_tokens < 1):
        raise ValueError(f"piece_tokens is a whole number of at least 1, not {piece_tokens!r}.")
    logits = Logits(head, hidden, {}, Sizes(room=room.for_passes(None)))
    if piece_tokens:
        logits.tokens = logits.longest_whole = piece_tokens
    rows, own = np.arange(tensors.count(labels)), loss or partial(_cross_entropy, ignore_index=ignore_index)
    if obstacle := logits.obstacle(labels, ignore_index, own):
        raise ValueError(f"loss_in_pieces cannot cut this output layer with its loss, which {obstacle}. Run it whole.")
    return logits.losses(rows, labels, ignore_index, own, is_cross_entropy=loss is None).reshape(labels.shape)


class Logits:
    """A call of an output layer that has been put off. A *row* is a token, by its number in the flattened input."""

    def __init__(self, head: Layer, hidden: Tensor, options: Mapping[str, Any], sizes: Sizes) -> None:
        self.head, self.hidden, self.options, self._sizes, self._casts = head, hidden, options, sizes, Casts.now()
        width, self._has_gradients = hidden.shape[-1], modes.has_gradients()
        matrix = max(head.parameters(), key=tensors.count, default=None)
        self.words = width if matrix is None else max(1, tensors.count(matrix) // width)
        self.tokens = pieces.loss_tokens(self.words, width, sizes.room, sizes.bucket_bytes)
        is_trained = self._has_gradients and matrix is not None and not matrix.stop_gradient
        self.longest_whole = max(self.tokens, pieces.longest_whole_loss(self.words, width) * is_trained)

    def whole(self) -> Tensor:
        return self._of(self.hidden)

    def in_pieces(self, rows: np.ndarray, each: Callable[[Tensor], None]) -> None:
        """Shows `each` the logits of these rows, in order, a piece at a time and with no gradient."""

        def go_over(x: Tensor) -> Tensor:
            return work.sweep(x, [], None, for_input=False)[0]

        def finish(logits: Tensor, _: int) -> Tensor:
            each(logits)
            return paddle.zeros(logits.shape[:1])

        work = self._work(finish)
        with paddle.no_grad():
            layer_hooks.as_call_of(self.head, go_over, self._input(rows))

    def obstacle(self, labels: Tensor, ignore_index: int, loss: Loss) -> str | None:
        """See `Work.obstacle`."""
        values = labels.numpy().reshape(-1)
        sample = paddle.to_tensor(np.resize(values[values != ignore_index][:1], 2))
        work, x = self._work(lambda logits, _: loss(logits, sample)), self.hidden.reshape([-1, self.hidden.shape[-1]])
        with paddle.no_grad():
            return layer_hooks.as_call_of(self.head, work.obstacle, x)

    def losses(
        self, rows: np.ndarray, labels: Tensor, ignore_index: int, loss: Loss, *, is_cross_entropy: bool
    ) -> Tensor:
        """One for each of the `rows`, which have a label each. A cross-entropy has to give 0 for an ignored one."""
        values = labels.numpy().reshape(-1)
        counts_all = self._sizes.is_measured and is_cross_entropy
        counted = np.arange(len(values)) if counts_all else np.flatnonzero(values != ignore_index)
        waves.allow_for(self._peak_bytes(len(values)) - self._peak_bytes(len(counted)))  # others may ignore no label
        # Under stock the weights get a gradient of zeros even so.
        kept = counted if len(counted) else np.arange(1)
        x, own_labels = self._input(rows[kept]), paddle.to_tensor(values[kept] if len(counted) else values[:1] * 0)
        if len(kept) <= self.longest_whole or ambient.widens_gradients_after_each_pass():
            found = loss(self._of(x.unsqueeze(0)).squeeze(0), own_labels)
        else:
            found = self._in_pieces(x, own_labels, loss, is_cross_entropy=is_cross_entropy)
        if len(counted) == len(values):
            return found
        zeros, positions = paddle.zeros([len(values)], found.dtype), paddle.to_tensor(kept)
        return modes.without_casts(paddle.scatter, zeros, positions, found if len(counted) else found * 0)

    def _peak_bytes(self, count: int) -> int:
        hidden = _HIDDEN_COPIES * count * self.hidden.shape[-1] * self.hidden.element_size()
        return min(count, self.longest_whole) * self.words * pieces.LOGIT_BYTES + hidden

    def _in_pieces(self, x: Tensor, labels: Tensor, loss: Loss, *, is_cross_entropy: bool) -> Tensor:
        casts = Casts.now()

        def finish(logits: Tensor, first: int) -> Tensor:
            with casts.applied():
                return loss(logits, tensors.view(labels, first, logits.shape[0]))

        py_layers.tested_offset()
        work = self._work(finish)
        # In fp16, a gradient underflows or overflows as under stock only if it has the scaler's factor from the start.
        if self.head not in _uneven and "float16" not in (tensors.dtype_name(x.dtype), self._casts.dtype):
            work.common_gradient = partial(_common_gradient, self.head, is_cross_entropy)
        return layer_hooks.as_call_of(self.head, work.run, x)

    def _work(self, finish: Callable[[Tensor, int], Tensor]) -> Work:
        return Work(layer=self.head, tokens=self.tokens, options=self.options, finish=finish, casts=self._casts)

    def _input(self, rows: np.ndarray) -> Tensor:
        flat = modes.without_casts(self.hidden.reshape, [-1, self.hidden.shape[-1]])
        if np.array_equal(rows, np.arange(flat.shape[0])):
            return flat
        return modes.without_casts(paddle.gather, flat, paddle.to_tensor(rows))

    def _of(self, hidden: Tensor) -> Tensor:
        with self._casts.applied(), paddle.set_grad_enabled(self._has_gradients and modes.has_gradients()):
            return call_now(self.head, hidden, self.options)


def _cross_entropy(logits: Tensor, labels: Tensor, *, ignore_index: int) -> Tensor:
    cross_entropy = partial(paddle.nn.functional.cross_entropy, ignore_index=ignore_index, reduction="none")
    return modes.without_casts(lambda: cross_entropy(logits.astype("float32"), labels).reshape([-1]))


def _common_gradient(head: Layer, is_cross_entropy: bool, losses: Tensor, gradient: Tensor) -> float | None:
    """Some models leave a token out of the mean if its cross-entropy is exactly 0. So is its gradient, to rounding."""
    factors = gradient.astype("float32").numpy()
    factors = factors[losses.astype("float32").numpy() != 0] if is_cross_entropy else factors
    if (factors == factors[:1]).all():
        return float(factors[0]) if len(factors) else 0.0
    _uneven.add(head)
    return None
