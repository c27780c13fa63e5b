"""The time from `on_train_begin` to the first forward pass, at one number of tensors and at ten times as many."""

import statistics

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

COUNTS, TARGET = [2_000, 20_000], 12.0
MODES = {
    "`--flatten_param_grads`": (1, {"flatten_param_grads": True}),
    "`--offload_optimizer --offload_gradients`": (1, {"offload_optimizer": True, "offload_gradients": True}),
    "`--auto_dp` level 3, two ranks": (2, {"auto_dp": True, "auto_dp_sharding_level": 3}),
}


def run(settings: Settings) -> Table:
    table = Table("Processor seconds of set-up, by the number of parameter tensors")
    for mode, (ranks, flags) in MODES.items():
        arguments = {"counts": COUNTS, "flags": flags, "rounds": min(settings.rounds, 3)}
        rounds = emulated.call("many_tensors:measure", settings.output / "set_up.log", ranks=ranks, **arguments)
        few, many = map(statistics.median, zip(*rounds, strict=True))
        table.rows.append(
            {
                "Mode": mode,
                f"{COUNTS[0]:,} tensors": f"{few:.2f}",
                f"{COUNTS[1]:,} tensors": f"{many:.2f}",
                "Ratio": f"{many / few:.1f}",
                "Target": f"{TARGET:g} or less",
                "Result": "met" if many / few <= TARGET else "**missed**",
            }
        )
        table.measurements.append({"Mode": mode, "rounds": rounds})
    return table
