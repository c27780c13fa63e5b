"""A simulation: the trace of one step with everything streamed, from which the picture of a step is drawn."""

import json
from collections import Counter

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

STREAMED = {"offload_parameters": True, "offload_activations": True, "recompute": True, "optimizer_bucket_mb": 1}


def run(settings: Settings) -> Table:
    trace = settings.output / "step_trace.json"
    job = {"flags": STREAMED | {"offload_trace": str(trace)}, "tokens": 12288, "stretch": 2500, "layers": 6}
    emulated.call("watched_job:samples_a_second", settings.output / "step.log", **job)
    busy: Counter[str] = Counter()
    for event in json.loads(trace.read_text())["traceEvents"]:
        busy[event.get("cat")] += event.get("dur", 0)
    table = Table("Simulation: the step in the picture")
    for row in ("compute", "uploads", "downloads", "update", "disk"):
        table.rows.append({"Row": row, "Share of the step": f"{busy[row] / busy['phase']:.2f}"})
    return table
