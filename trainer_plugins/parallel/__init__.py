"""Data parallelism: reduction, shards, and gathering them."""
