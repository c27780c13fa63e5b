"""What the callbacks ask of the step."""

import math
from dataclasses import dataclass, replace
from numbers import Real

from trainer_plugins.parallel.options import Parallel

UPDATES = ("auto", "host", "device")
DEFAULT_BUCKET_MB = 32.0


@dataclass(frozen=True)
class Offload:
    update: str = "auto"
    bucket_mb: float | None = None  # None leaves it to `Options.default_bucket_mb`
    gradients: bool = False
    directory: str | None = None
    ratio: float = 1.0

    def __post_init__(self) -> None:
        if self.update not in UPDATES:
            raise ValueError(f"Unknown --offload_update mode {self.update!r}. Use one of {', '.join(UPDATES)}.")
        check_bucket(self.bucket_mb)
        if isinstance(self.ratio, bool) or not isinstance(self.ratio, Real) or not 0 <= float(self.ratio) <= 1:
            raise ValueError(f"--offload_ratio (ratio) is a share of the state, from 0 to 1, not {self.ratio!r}.")
        if self.directory == "":
            raise ValueError("--offload_dir (directory) is empty. Give a path, or leave it out.")


@dataclass(frozen=True)
class Options:
    offload: Offload | None = None
    flatten: bool = False
    parallel: Parallel | None = None
    default_bucket_mb: float = DEFAULT_BUCKET_MB
    accumulates: bool = True  # whether a step may have several backward passes
    merged_groups: bool = False  # see `optimizers.merges_groups`

    @property
    def owns_gradients(self) -> bool:
        """Whether the step keeps the gradients, and so has to unscale and clear them."""
        return self.flatten or self.parallel is not None or self.takes_gradients

    @property
    def takes_gradients(self) -> bool:
        """Whether gradients leave their parameters during the backward pass."""
        return bool((self.offload and self.offload.gradients) or (self.parallel and self.parallel.level >= 2))

    @property
    def only_averages(self) -> bool:
        return self.parallel is not None and not (self.parallel.level or self.offload or self.flatten)

    def after_training(self) -> "Options":
        """The model is a plain model again, and offloaded state stays where it is."""
        return replace(
            self, flatten=False, parallel=None, offload=self.offload and replace(self.offload, gradients=False)
        )

    @property
    def bucket_bytes(self) -> int:
        return int(((self.offload and self.offload.bucket_mb) or self.default_bucket_mb) * 2**20)


def check_bucket(size: object) -> None:
    if size is not None and (isinstance(size, bool) or not isinstance(size, Real) or not 0 < float(size) < math.inf):
        raise ValueError(
            f"--optimizer_bucket_mb (bucket_mb) must be a positive number of megabytes, not {size!r}. "
            f"The default is {DEFAULT_BUCKET_MB:g}."
        )
