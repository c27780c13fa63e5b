"""The bytes of a transformer's activations, as PaddleNLP's layers save them with no fused operators."""

from dataclasses import dataclass
from typing import NamedTuple

from trainer_plugins.planning import pieces


@dataclass(frozen=True, kw_only=True)
class Architecture:
    layers: int
    hidden: int
    heads: int
    query: int  # the width of all heads together
    key: int  # and of all keys, which the values have too
    inner: int  # of the feed-forward part, or of all the experts that one token meets
    logits: int  # for each token
    is_decoder: bool
    # Whether --offload_activations can run its loss in pieces, and its MLPs and norms.
    cuts_loss: bool = False
    cuts_layers: bool = False


class Cuts(NamedTuple):
    """The tokens of a piece, or 0 for what runs whole."""

    loss: int = 0
    layer: int = 0


def cuts(model: Architecture, tokens: int, element: int, room: int, bucket_bytes: int, *, frozen: bool) -> Cuts:
    """Of a micro-batch under --offload_activations. `room` is as in `pieces.py`."""
    loss = pieces.loss_tokens(model.logits, model.hidden, room, bucket_bytes) if model.cuts_loss else tokens
    sizes = model.hidden, model.inner, element, room
    is_long = model.cuts_layers and tokens > max(pieces.longest_whole(*sizes), pieces.layer_tokens(*sizes))
    whole_loss = max(loss, 0 if frozen else pieces.longest_whole_loss(model.logits, model.hidden))
    return Cuts(loss * (tokens > whole_loss), pieces.layer_tokens(*sizes) * is_long)


class Activations(NamedTuple):
    in_loss: int  # on the device, while the loss is computed
    in_layer: int  # and while the last layer runs
    host: int
    saved: int  # for the backward pass, on either side
    cuts: Cuts = Cuts()

    @property
    def device(self) -> int:
        return max(self.in_loss, self.in_layer)


def logit_bytes(element: int) -> int:
    """At the peak of the loss. In fp32 there is no copy in half precision."""
    return pieces.LOGIT_BYTES if element < 4 else 2 * element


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
    cut: Cuts,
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
    if cut.layer:  # of a norm and of the MLP, only the input is kept
        layer = element * (4 * hidden + 2 * model.query + 2 * model.key) + scores * (4 + 2 * is_half)
        temporaries = max(10 * scores, (7 if recompute else 4) * element * hidden)  # gradients, and what is prefetched
    kept = model.layers * (element * hidden if recompute else layer)
    in_layer = temporaries + layer * recompute
    if offloaded and not recompute:
        in_layer = max(in_attention, temporaries + layer // 2 if cut.layer else 2 * inner + layer // 2)
    tokens, staying = rows * length, kept * (not offloaded)
    logits = (cut.loss or tokens) * model.logits * logit_bytes(element)
    piece = cut.layer * (pieces.mlp_token_bytes(hidden, model.inner, element) + 3 * inner * frozen)  # with adapters
    in_loss, in_layer = tokens * (staying + 8 * hidden) + logits, tokens * (staying + in_layer) + piece
    return Activations(in_loss, in_layer, tokens * kept * offloaded, tokens * kept, cut)
