"""From the ranks' shares of a column to the whole."""

import paddle

from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory.columns import Column, Window
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Bucket, Layout


def gathered(column: Column, bucket: Bucket, ranks: Ranks, link: Link) -> Tensor:
    """The whole bucket, on the device."""
    share = link.to_device(column.view(bucket.share))
    whole = paddle.empty([share.shape[0] * ranks.count], column.dtype)
    ranks.all_gather(whole, share)
    return whole


def publish_on_hosts(column: Column, layout: Layout, bucket: Bucket, ranks: Ranks, link: Link) -> None:
    """Gives every rank's host the others' shares of a bucket, by way of the devices."""
    window = Window(paddle.empty([bucket.whole.length], column.dtype), bucket.whole)
    for segment in bucket.segments:
        link.copy(window.view(segment), column.view(segment))
    ranks.all_gather(window.buffer, window.view(bucket.share))
    for part in layout.parts(bucket.whole, bucket.members):
        link.copy(column.view(part), window.view(part))
