"""From the ranks' shares of a column to the whole."""

import paddle

from trainer_plugins.buckets import Bucket, Layout
from trainer_plugins.compat import devices, tensors
from trainer_plugins.compat.collectives import Ranks
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.storage.columns import Blocks, Column
from trainer_plugins.storage.link import Link


def gathered(column: Column, bucket: Bucket, ranks: Ranks, link: Link) -> Tensor:
    """The whole bucket, on the device."""
    share = link.to_device(column.view(bucket.share))
    whole = paddle.empty([share.shape[0] * ranks.count], column.dtype)
    ranks.all_gather(whole, share)
    return whole


def to_host(column: Blocks, layout: Layout, block: int, ranks: Ranks, link: Link, wanted: bool) -> Tensor | None:
    """The whole block in host memory, on the ranks that want it. The device holds one bucket at a time."""
    whole = devices.host_zeros(layout.blocks[block].size * column.width, column.dtype) if wanted else None
    for bucket in layout.blocks[block].buckets:
        values = gathered(column, bucket, ranks, link)
        if whole is not None:
            link.copy(tensors.view(whole, bucket.whole.start * column.width, values.shape[0]), values)
    return whole
