"""The room from which the sizes of pieces follow."""

from dataclasses import dataclass

from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB


@dataclass(kw_only=True)
class Sizes:
    """They change only between steps: a recomputed layer has to be cut as it was in its forward pass."""

    room: int
    bucket_bytes: int = int(DEFAULT_BUCKET_MB * 2**20)
    is_measured: bool = False  # whether this step's memory will stand for that of others, which may ignore no label
    has_cut: bool = False  # whether any layer has run in pieces
    # From the next step on, shorter batches are cut too. Otherwise they could need more memory than the longest.
    cuts_all: bool = False
