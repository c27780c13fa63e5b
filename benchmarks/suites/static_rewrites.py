"""The time to rewrite a static program, at one size and at ten times as many operators."""

import gc
import statistics
import time

from benchmarks.report import Table
from benchmarks.settings import Settings

LAYERS, TARGET = 20, 12.0


def run(settings: Settings) -> Table:
    import paddle

    from tests.support.programs import Model
    from trainer_plugins import static

    def measure(names: list[str], layers: int) -> tuple[int, float]:
        model = Model(layers=layers, width=2)
        operators = model.main.num_ops()
        gc.collect()
        start = time.perf_counter()
        model.rewritten(*(getattr(static, name) for name in names))
        return operators, time.perf_counter() - start

    table = Table("The time to rewrite a static program")
    names = ["offload_optimizer_state", "offload_master_parameters", "shard_parameter_casts"]
    with paddle.pir_utils.IrGuard():
        rounds = [(measure(names, LAYERS), measure(names, 10 * LAYERS)) for _ in range(min(settings.rounds, 3))]
    (few, _), (many, _) = rounds[0]
    short, long = (statistics.median(pair[index][1] for pair in rounds) for index in (0, 1))
    table.rows.append(
        {
            "Operators": f"{few:,} and {many:,}",
            "ms": f"{short * 1000:.0f} and {long * 1000:.0f}",
            "Ratio": f"{long / short:.1f}",
            "Target": f"{TARGET:g} or less",
            "Result": "met" if long / short <= TARGET else "**missed**",
        }
    )
    table.measurements.append({"rewrites": names, "rounds": rounds})
    return table
