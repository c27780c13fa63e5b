"""From the ranks' shares of a column to the whole."""

import paddle

from trainer_plugins.compat.collectives import Ranks
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.columns import Column
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Bucket


def gathered(column: Column, bucket: Bucket, ranks: Ranks, link: Link) -> Tensor:
    """The whole bucket, on the device."""
    share = link.to_device(column.view(bucket.share))
    whole = paddle.empty([share.shape[0] * ranks.count], column.dtype)
    ranks.all_gather(whole, share)
    return whole
