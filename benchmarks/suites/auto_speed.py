"""A simulation: the busy share of the reference job with `--offload_auto`, beside the best fixed flags that fit."""

from typing import Any

from benchmarks.contenders import emulated
from benchmarks.report import Table, Target
from benchmarks.settings import Settings

CAPS_MIB = [24, 36, 48, 72, 100, 150, 220, 300, 420, 600]
TARGET = Target(0.97)
FIXED: list[dict[str, Any]] = [
    {},
    *({"offload_optimizer": True, "offload_ratio": ratio} for ratio in (0.25, 0.5, 0.75, 1.0)),
    {"offload_gradients": True},
    *({"offload_parameters": True, "offload_ratio": ratio} for ratio in (0.5, 1.0)),
]


def timed(flags: dict[str, Any], settings: Settings, cap: int | None = None) -> dict[str, Any]:
    job = {"flags": flags, "micro_batches": 4, "stretch": 300}
    return emulated.call("reference_job:time_steps", settings.output / "auto_speed.log", cap=cap, **job)


def run(settings: Settings) -> Table:
    """Fixed flags count as fitting if their live tensors do, although the allocator reserves more."""
    table = Table("Simulation: the busy share of the reference job with `--offload_auto`, 4 micro-batches")
    caps = [cap for cap in CAPS_MIB if settings.selects(f"cap {cap} MiB")]
    fixed = [{"flags": flags, **timed(flags, settings)} for flags in FIXED if caps]
    for cap in caps:
        (share,) = timed({"offload_auto": True}, settings, cap * 2**20)["shares"]
        best = max((one for one in fixed if one["peak_bytes"] <= cap * 2**20), key=lambda one: one["shares"])
        words = " ".join(
            f"--{name}" + ("" if value is True else f" {value:g}") for name, value in best["flags"].items()
        )
        table.rows.append(
            {
                "Cap, MiB": str(cap),
                "Busy share": f"{share:.3f}",
                "Best fixed flags": f"`{words}`" if words else "none",
                "Their share": f"{best['shares'][0]:.3f}",
                "Ratio": f"{(ratio := share / best['shares'][0]):.2f}",
                "Result": TARGET.verdict(ratio),
            }
        )
        table.measurements.append({"cap_mib": cap, "share": share, "best": best})
    return table
