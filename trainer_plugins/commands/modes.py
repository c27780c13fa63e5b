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
    parameters: bool = False
    activations: bool = False
    recompute: bool = False

    @property
    def name(self) -> str:
        moved = "parameters" if self.parameters else "offload"
        parts = {
            f"level {self.level}": self.level is not None,
            "flatten": self.flatten,
            moved if self.ratio == 1 else f"{moved} {self.ratio:g}": self.ratio or self.parameters,
            "gradients": self.gradients,
            "directory": self.disk,
            "activations": self.activations,
            "recompute": self.recompute,
        }
        return " + ".join(part for part, used in parts.items() if used) or "stock"

    def offload(self, directory: str, state_bits: int, frozen_bits: int | None) -> Offload:
        return Offload(
            ratio=self.ratio,
            gradients=self.gradients or self.parameters,
            directory=directory if self.disk else None,
            parameters=self.parameters,
            activations=self.activations,
            state_bits=state_bits,
            frozen_bits=frozen_bits,
        )

    def placement(
        self, offload: Offload, *, ranks: int, bucket_mb: float, accumulates: bool, room: int | None
    ) -> Placement:
        return Placement(
            offload=offload if self.ratio or self.parameters else None,
            flatten=self.flatten,
            sharding=None if self.level is None else Sharding(level=self.level, rank=0, ranks=ranks),
            default_bucket_mb=bucket_mb,
            accumulates=accumulates,
            room=room,
        )

    def flags(self, offload: Offload) -> list[str]:
        parallel = [] if self.level is None else ["--auto_dp", "--auto_dp_sharding_level", str(self.level)]
        return parallel + ["--flatten_param_grads"] * self.flatten + offload.flags() + ["--recompute"] * self.recompute

    def variants(self) -> list["Mode"]:
        """With each way to keep the activations."""
        return [replace(self, activations=sent, recompute=again) for again in (False, True) for sent in (False, True)]


def simplest_first(ranks: int) -> list[Mode]:
    moved = [Mode(ratio=1), Mode(ratio=1, gradients=True), Mode(ratio=1, parameters=True)]
    offloads = [replace(mode, disk=disk) for disk in (False, True) for mode in moved]
    if ranks == 1:
        return [Mode(flatten=True), Mode(), Mode(ratio=0.5), *offloads]
    # At level 0 every rank would offload the whole state, where level 1 offloads a share for the same traffic.
    sharded = [replace(mode, level=level) for mode in offloads for level in (1, 2, 3)]
    return [*(Mode(level) for level in range(4)), Mode(1, ratio=0.5), *sharded]
