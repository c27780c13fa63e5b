"""From the ranks' shares of a column to the whole."""

from collections.abc import Sequence

import paddle

from trainer_plugins import mapped
from trainer_plugins.compat import tensors
from trainer_plugins.compat.collectives import Ranks
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.columns import Blocks, Column
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Bucket


def gathered(column: Column, bucket: Bucket, ranks: Ranks, link: Link) -> Tensor:
    """The whole bucket, on the device."""
    share = link.to_device(column.view(bucket.share))
    whole = paddle.empty([share.shape[0] * ranks.count], column.dtype)
    ranks.all_gather(whole, share)
    return whole


def to_host(column: Blocks, buckets: Sequence[Bucket], ranks: Ranks, link: Link, whole: Tensor | None) -> None:
    """Fills `whole` with a block's `buckets`, on the ranks that give one. The device holds one bucket at a time."""
    for bucket in buckets:
        values = gathered(column, bucket, ranks, link)
        if whole is not None:
            link.copy(tensors.view(whole, bucket.whole.start * column.width, values.shape[0]), values)
        mapped.forget_pages()
