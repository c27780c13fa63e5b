"""Where a bucket lives and how it moves."""
