"""The Python that our hooks add to a decoder layer of nine parameters, which stretched timings hide."""

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

TARGET_MS = 1.0
MODES = {
    "`--offload_gradients`": {"offload_gradients": True},
    **{f"level {level}, 2 ranks": {"auto_dp": True, "auto_dp_sharding_level": level} for level in (0, 2, 3)},
}


def run(settings: Settings) -> Table:
    table = Table("Milliseconds that the flags add to a decoder layer, the emulated device's own work included")
    for name, flags in MODES.items():
        ranks = 2 if flags.get("auto_dp") else 1
        seconds = emulated.call("reference_job:hook_seconds", settings.output / "hooks.log", ranks=ranks, flags=flags)
        forward, backward = (1000 * time for time in seconds)
        result = "met" if max(forward, backward) <= TARGET_MS else "**missed**"
        table.rows.append({"Mode": name, "Forward": f"{forward:.2f}", "Backward": f"{backward:.2f}", "Result": result})
        table.measurements.append({"Mode": name, "seconds": seconds})
    return table
