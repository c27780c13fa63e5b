"""Checkpoints and weight files in the stock formats, read and written a piece at a time."""
