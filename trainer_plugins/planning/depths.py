"""How much is under way at once. The pipelines keep to these, and footprints count with them."""

PIPELINE_ELEMENTS = 1 << 20  # enough to outweigh the Python around a bucket, and few enough to stay in the cache
PIPELINE_BUCKETS = 24  # nothing hides the first download and the last upload, so each should be a small part
UPDATE_WINDOWS = 3  # one bucket comes down while one is updated and one goes up
DISK_WINDOWS = 4  # the device update keeps three buckets open while a fourth is written
GRADIENT_COPIES = 4  # each keeps its gradient on the device
