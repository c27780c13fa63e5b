"""The bytes of a transformer's activations, as PaddleNLP's layers save them with no fused operators."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Architecture:
    layers: int
    hidden: int
    heads: int
    query: int  # the width of all heads together
    inner: int  # of the feed-forward part, or of all the experts that one token meets
    logits: int  # for each token
    is_decoder: bool


class Activations(NamedTuple):
    in_loss: int  # on the device, while the loss is computed
    in_layer: int  # and while the last layer runs
    host: int
    saved: int  # for the backward pass, on either side

    @property
    def device(self) -> int:
        return max(self.in_loss, self.in_layer)


def activations(
    model: Architecture,
    rows: int,
    length: int,
    element: int,
    *,
    flash: bool,
    recompute: bool,
    offloaded: bool,
    frozen: bool,
) -> Activations:
    """`element` is the bytes of a value. Without `flash`, attention keeps a score for each pair of tokens.

    The factors count tensors, and were read off the emulated device by varying one size at a time.
    """
    is_half, hidden, inner = element < 4, model.hidden, element * model.inner
    scores = 0 if flash else model.heads * length
    if model.is_decoder:  # norms and the softmax work in fp32
        layer = 8 * hidden + element * (5 * hidden + 3 * model.query) + 3 * inner + scores * (4 + 2 * is_half)
        layer -= 2 * element * hidden * frozen  # a frozen norm does not keep what its weight multiplies
        temporaries = max(10 * scores - 3 * inner if recompute else 12 * scores - inner, 2 * inner)
        in_attention = 15 * (scores + hidden)  # all that its backward pass has at once
    else:  # with the masks of dropout
        layer = 2 * hidden + 8 * element * hidden + 2 * inner + scores * (2 * element + 1)
        temporaries, in_attention = 2 * inner, 0
    kept = model.layers * (element * hidden if recompute else layer)
    in_loss = model.logits * (8 + 2 * is_half) + 8 * hidden
    in_layer = temporaries + layer * recompute
    if offloaded and not recompute:
        in_layer = max(in_attention, 2 * inner + layer // 2)
    tokens, staying = rows * length, kept * (not offloaded)
    return Activations(*(tokens * size for size in (staying + in_loss, staying + in_layer, kept * offloaded, kept)))
