"""How many tokens the output layer, and the sublayers that work token by token, take at once.

`room` is what the device has left for a pass, beside all that lasts.
"""

from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB

LOGIT_BYTES = 10  # at the peak of the loss: the logit in half precision, and its softmax and gradient in fp32
_LOSS_PIECES_IN_THE_ROOM, _LAYER_PIECES_IN_THE_ROOM, _WHOLE_LAYERS_IN_THE_ROOM = 8, 16, 2
_BUCKETS_IN_A_PIECE = 4
_SUMMED_BYTES = 6  # for an element of the output weight: the sum of its gradients, and the gradient of one piece
# The elements that one token has in a decoder layer at its peak, in widths of the MLP and in hidden sizes.
_INNER_WIDTHS, _HIDDEN_WIDTHS = 5, 22


def steady(room: int) -> int:
    """Rounded down to four bits. Pieces' sizes show in the last bit of a result, and a stray tensor should not."""
    dropped = max(0, room.bit_length() - 4)
    return room >> dropped << dropped


def loss_tokens(words: int, hidden: int, room: int, bucket_bytes: int) -> int:
    """Each piece costs a pass over the weight's gradient, so pieces are large, unless a lowered bucket asks for less.

    Even then a piece has a quarter as many tokens as the hidden size. Its logits are then small beside that gradient.
    With Qwen2.5-7B and 20 GiB of room, a piece is 1,765 tokens, and 896 with a bucket of 1 MiB.
    """
    most = room // _LOSS_PIECES_IN_THE_ROOM // (LOGIT_BYTES * words)
    if bucket_bytes < DEFAULT_BUCKET_MB * 2**20:
        most = min(most, max(_BUCKETS_IN_A_PIECE * bucket_bytes // (LOGIT_BYTES * words), hidden // 4))
    return max(1, most)


def longest_whole_loss(words: int, hidden: int) -> int:
    """The most tokens for which pieces would cost a trained output layer more memory than they save.

    They need its gradient in fp32 beside that of a piece, which for Qwen2.5-7B weighs as much as the logits of 2,150
    tokens. Less than a default bucket does not count.
    """
    return _SUMMED_BYTES * hidden // LOGIT_BYTES if _SUMMED_BYTES * hidden * words > DEFAULT_BUCKET_MB * 2**20 else 0


def longest_whole(hidden: int, inner: int, itemsize: int, room: int) -> int:
    """The most tokens for which a layer runs whole. Pieces cost its MLP a further forward pass."""
    return room // _WHOLE_LAYERS_IN_THE_ROOM // (itemsize * (_INNER_WIDTHS * inner + _HIDDEN_WIDTHS * hidden))


def layer_tokens(hidden: int, inner: int, itemsize: int, room: int) -> int:
    """Of a piece of an MLP or a norm."""
    return max(1, room // _LAYER_PIECES_IN_THE_ROOM // mlp_token_bytes(hidden, inner, itemsize))


def mlp_token_bytes(hidden: int, inner: int, itemsize: int) -> int:
    """What each token of a piece has at the peak of an MLP's backward pass."""
    return itemsize * (_INNER_WIDTHS * inner + 4 * hidden)
