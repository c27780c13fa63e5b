"""Where things are asked to live. Every flag is a way to write a placement."""

import os
from dataclasses import dataclass, replace
from numbers import Real

from trainer_plugins.planning import groups, rounding
from trainer_plugins.planning.compact import BITS, EXACT

UPDATES = ("auto", "host", "device")
DEFAULT_BUCKET_MB = 32.0
_LARGEST_BUCKET_MB = 10**12


@dataclass(frozen=True, kw_only=True)
class Offload:
    update: str = "auto"
    bucket_mb: float | None = None  # None leaves it to `Placement.default_bucket_mb`
    gradients: bool = False
    directory: str | None = None
    ratio: float = 1.0
    parameters: bool = False  # with them, `ratio` is of weights, gradients and state together
    activations: bool = False
    state_bits: int = EXACT
    frozen_bits: int | None = None  # with `parameters`

    def __post_init__(self) -> None:
        if self.update not in UPDATES:
            raise ValueError(f"Unknown --offload_update mode {self.update!r}. Use one of {', '.join(UPDATES)}.")
        if self.bucket_mb is not None:
            check_bucket(self.bucket_mb)
        if isinstance(self.ratio, bool) or not isinstance(self.ratio, Real) or not 0 <= float(self.ratio) <= 1:
            raise ValueError(f"--offload_ratio (ratio) is a share of the state, from 0 to 1, not {self.ratio!r}.")
        if isinstance(self.state_bits, float) or self.state_bits not in BITS:
            raise ValueError(f"--offload_state_bits (state_bits) is 32, 16 or 8, not {self.state_bits!r}.")
        if self.state_bits != EXACT and self.update == "device":
            raise ValueError(
                f"--offload_state_bits {self.state_bits} needs the host update. Remove --offload_update device."
            )
        bits = self.frozen_bits
        if bits is not None and (isinstance(bits, float) or bits not in rounding.BITS):
            raise ValueError(
                f"--offload_frozen_bits (frozen_bits) is 8 or 4, not {bits!r}. Leave it out to round none."
            )
        if self.directory == "":
            raise ValueError("--offload_dir (directory) is empty. Give a path, or leave it out.")

    def with_implied(self) -> "Offload":
        parameters = self.parameters or self.frozen_bits is not None
        return replace(self, parameters=parameters, gradients=self.gradients or parameters)

    def flags(self) -> list[str]:
        """The words that ask for it, the bucket aside."""
        moves_state = self.ratio > 0 or self.gradients
        parts = [
            (["--offload_parameters" if self.parameters else "--offload_optimizer"], moves_state),
            (["--offload_ratio", f"{self.ratio:g}"], moves_state and self.ratio < 1),
            (["--offload_gradients"], self.gradients and not self.parameters),
            (["--offload_activations"], self.activations),
            (["--offload_dir", str(self.directory)], moves_state and self.directory),
            (["--offload_update", self.update], moves_state and self.update != "auto"),
            (["--offload_state_bits", str(self.state_bits)], moves_state and self.state_bits != EXACT),
            (["--offload_frozen_bits", str(self.frozen_bits)], self.frozen_bits),
        ]
        return [word for words, is_used in parts if is_used for word in words]


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """Data parallelism, as one rank sees it. Level 1 shares out the state, 2 the gradients too, 3 the weights too."""

    level: int
    rank: int
    ranks: int


@dataclass(frozen=True, kw_only=True)
class Yielding:
    """What can give way on the device, beside the state. See Note [Giving way]."""

    gradients: bool
    weights: bool


@dataclass(frozen=True, kw_only=True)
class Placement:
    offload: Offload | None = None
    flatten: bool = False
    sharding: Sharding | None = None
    default_bucket_mb: float = DEFAULT_BUCKET_MB
    accumulates: bool = True  # whether a step may have several backward passes
    has_device: bool = True  # on the CPU, the host is the device
    room: int | None = None  # the bytes that the job may use of the device, if that is known
    yielding: Yielding | None = None

    @property
    def level(self) -> int:
        return self.sharding.level if self.sharding else 0

    @property
    def directory(self) -> str | None:
        return self.offload.directory if self.offload else None

    @property
    def frozen_bits(self) -> int | None:
        return self.offload.frozen_bits if self.offload else None

    @property
    def bucket_bytes(self) -> int:
        return int(((self.offload and self.offload.bucket_mb) or self.default_bucket_mb) * 2**20)

    @property
    def group_bytes(self) -> int:
        return groups.size_limit(self.bucket_bytes, self.room)

    @property
    def offloads_gradients(self) -> bool:
        return self.offload is not None and self.offload.gradients

    @property
    def offloads_parameters(self) -> bool:
        return self.offload is not None and self.offload.parameters

    @property
    def pages_weights(self) -> bool:
        return self.yielding is not None and self.yielding.weights

    @property
    def pages_gradients(self) -> bool:
        return self.yielding is not None and self.yielding.gradients

    @property
    def fetches_weights(self) -> bool:
        """Whether the layers have hooks that bring their weights from the host, always or when they have given way."""
        return self.offloads_parameters or self.pages_weights

    @property
    def takes_gradients(self) -> bool:
        """Whether gradients leave their parameters during the backward pass."""
        return self.offloads_gradients or self.pages_gradients or self.level >= 2

    @property
    def owns_gradients(self) -> bool:
        """Whether the step keeps the gradients, and so has to unscale and clear them."""
        return self.flatten or self.sharding is not None or self.takes_gradients

    @property
    def only_averages(self) -> bool:
        return self.sharding is not None and not (self.level or self.offload or self.flatten)

    def after_training(self) -> "Placement":
        """Gradients are plain again, and offloaded state and weights stay where they are."""
        offload = self.offload and replace(self.offload, gradients=False, activations=False)
        return replace(self, flatten=False, sharding=None, offload=offload, yielding=None)


def expanded(directory: str | os.PathLike[str] | None) -> str | None:
    """No shell has expanded a `~` that is quoted, or that comes from a JSON file."""
    return None if directory is None else os.path.expanduser(directory)


def check_bucket(size: object) -> None:
    if isinstance(size, bool) or not isinstance(size, Real) or not 0 < float(size) <= _LARGEST_BUCKET_MB:
        raise ValueError(
            f"--optimizer_bucket_mb (bucket_mb) must be a positive number of megabytes, not {size!r}. "
            f"The limit is {_LARGEST_BUCKET_MB:,}. The default is {DEFAULT_BUCKET_MB:g}."
        )


def check_level(level: object) -> int:
    if isinstance(level, bool) or str(level) not in ("0", "1", "2", "3"):
        raise ValueError(
            f"The sharding level must be 0, 1, 2 or 3, not {level!r}. Level 1 shards the optimizer state, 2 the "
            "gradients too, and 3 the parameters too."
        )
    return int(str(level))
