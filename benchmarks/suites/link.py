"""A simulation: `optimizer.step()` over a link of limited speed, beside the slowest of its stages and their sum."""

import statistics

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings
from benchmarks.shapes import transformer_shapes

# How many times as long as the update one direction of the link takes.
LINKS = {"half as fast as the update": 2.0, "as fast as the update": 1.0}
STAGES = ("download", "update", "upload")
TARGET = 1.2


def run(settings: Settings) -> Table:
    table = Table(
        "Simulation: the bf16 step with the host update, unclipped, on an emulated link that has one core to itself"
    )
    for size in settings.sizes:
        results = emulated.call(
            "limited_link:measure",
            settings.output / "link.log",
            cap=8 * size + 2**30,
            shapes=transformer_shapes(size),
            slowdowns=list(LINKS.values()),
            rounds=settings.rounds,
        )
        for link, result in zip(LINKS, results, strict=True):
            rounds = result["rounds"]
            ms = {name: 1000 * statistics.median(times[name] for times in rounds) for name in rounds[0]}
            ratios = [times["step"] / max(times[stage] for stage in STAGES) for times in rounds]
            ratio = statistics.median(ratios)
            labels = {"Parameters": f"{size / 1e6:g}M", "Link": link}
            table.rows.append(
                {
                    **labels,
                    "GB/s each way": f"{result['bytes_per_second'] / 1e9:.2f}",
                    **{f"{stage.capitalize()} alone, ms": f"{ms[stage]:.1f}" for stage in STAGES},
                    "Their sum, ms": f"{sum(ms[stage] for stage in STAGES):.1f}",
                    "Step, ms": f"{ms['step']:.1f}",
                    "Step over the slowest (range)": f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                    "Target": f"{TARGET:.2f} or less",
                    "Result": "met" if ratio <= TARGET else "**missed**",
                }
            )
            table.measurements.append({**labels, "step_over_slowest": ratio, **result})
    return table
