"""How much is under way at once. The pipelines keep to these, and footprints count with them."""

from collections.abc import Sequence

import numpy as np

PIPELINE_ELEMENTS = 1 << 20  # enough to outweigh the Python around a bucket, and few enough to stay in the cache
PIPELINE_BUCKETS = 24  # nothing hides the first download and the last upload, so each should be a small part
UPDATE_WINDOWS = 3  # one bucket comes down while one is updated and one goes up
DISK_WINDOWS = 4  # the device update keeps three buckets open while a fourth is written
UPLOADS_FROM_FILES = 3  # buffers that have been read, and whose upload may be under way
CACHED_SHARE = 0.8  # of the spare RAM, in which the system keeps weights that the passes read from files
_LANDING_BLOCKS, _LANDING_BUCKETS, _LANDING_SHARE = 3, 32, 16


def landing_elements(largest_block: int, capacity: int, total: int) -> int:
    """Where gradients come down to be added: room for a few blocks, so that the backward pass seldom waits."""
    piece = min(largest_block, capacity)
    return max(2 * piece, min(_LANDING_BLOCKS * largest_block, _LANDING_BUCKETS * capacity, total // _LANDING_SHARE))


def ahead(sizes: Sequence[int]) -> int:
    """How many bytes are prefetched, where layers need these sizes in turn: twice the typical need.

    So a typical layer has two others on their way beside it. Typical is the median by bytes, not by count: for sizes of
    1, 1, 1, 400, 400 and 400 it is 400, where the many small ones would otherwise set the depth.
    """
    ordered = np.sort(sizes)
    return 2 * int(ordered[np.searchsorted(ordered.cumsum(), ordered.sum() / 2)]) if len(sizes) else 0
