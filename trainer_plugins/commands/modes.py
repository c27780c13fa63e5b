"""The mixes of flags that `plan` chooses from."""

from dataclasses import dataclass, replace

from trainer_plugins.planning.placement import Offload, Placement, Sharding


@dataclass(frozen=True)
class Mode:
    level: int | None = None  # of auto-DP
    flatten: bool = False
    ratio: float = 0  # the share of the state that is offloaded
    gradients: bool = False
    disk: bool = False

    @property
    def name(self) -> str:
        parts = {
            f"level {self.level}": self.level is not None,
            "flatten": self.flatten,
            "offload" if self.ratio == 1 else f"offload {self.ratio:g}": self.ratio,
            "gradients": self.gradients,
            "directory": self.disk,
        }
        return " + ".join(part for part, used in parts.items() if used) or "stock"

    def placement(self, *, ranks: int, bucket_mb: float, accumulates: bool, directory: str) -> Placement:
        offload = Offload(ratio=self.ratio, gradients=self.gradients, directory=directory if self.disk else None)
        return Placement(
            offload=offload if self.ratio else None,
            flatten=self.flatten,
            sharding=None if self.level is None else Sharding(level=self.level, rank=0, ranks=ranks),
            default_bucket_mb=bucket_mb,
            accumulates=accumulates,
        )

    def flags(self, directory: str) -> list[str]:
        parts = [
            (["--auto_dp", "--auto_dp_sharding_level", str(self.level)], self.level is not None),
            (["--flatten_param_grads"], self.flatten),
            (["--offload_optimizer"], self.ratio),
            (["--offload_ratio", f"{self.ratio:g}"], 0 < self.ratio < 1),
            (["--offload_gradients"], self.gradients),
            (["--offload_dir", directory], self.disk),
        ]
        return [word for words, used in parts if used for word in words]


def fastest_first(ranks: int) -> list[Mode]:
    """Ordered by the slowest path that a step takes: none, between ranks, to the host, to the disk."""
    offloads = [Mode(ratio=1, gradients=gradients, disk=disk) for disk in (False, True) for gradients in (False, True)]
    if ranks == 1:
        return [Mode(flatten=True), Mode(), Mode(ratio=0.5), *offloads]
    # At level 0 every rank would offload the whole state, where level 1 offloads a share for the same traffic.
    sharded = [replace(mode, level=level) for mode in offloads for level in (1, 2, 3)]
    return [*(Mode(level) for level in range(4)), Mode(1, ratio=0.5), *sharded]
