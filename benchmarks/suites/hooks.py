"""The Python that our hooks add to a decoder layer of nine parameters, which stretched timings hide."""

from statistics import median
from typing import Any, NamedTuple

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

_AS_IN_8B_MB = 0.001  # the narrow layer's matrices are 13 such buckets, as an 8B model's are of the default
_STREAMED = {"offload_parameters": True}
_TIMES_STOCK = 1.5  # on one rank, a mode may instead add this much of stock's time


class Mode(NamedTuple):
    flags: dict[str, Any]
    target: float | None  # the milliseconds that the flags may add
    micro_batches: int = 1


_IN_BUCKETS = _STREAMED | {"optimizer_bucket_mb": _AS_IN_8B_MB}
MODES = {
    "`--offload_parameters`": Mode(_STREAMED, 1.0),
    "the same with 13 buckets a layer": Mode(_IN_BUCKETS, None),
    "the same with 13 buckets a layer and 8 micro-batches, for each": Mode(_IN_BUCKETS, None, micro_batches=8),
    "`--offload_auto`, with a job that fits whole": Mode({"offload_auto": True}, None),
    "`--offload_gradients`": Mode({"offload_gradients": True}, 1.0),
    **{f"level {level}, 2 ranks": Mode({"auto_dp": True, "auto_dp_sharding_level": level}, 2.0) for level in (0, 2, 3)},
}


def run(settings: Settings) -> Table:
    table = Table("Milliseconds of a decoder layer's forward and backward pass, the emulated collectives aside")
    for name in filter(settings.selects, MODES):
        flags, target, micro_batches = MODES[name]
        ranks, log = 2 if flags.get("auto_dp") else 1, settings.output / "hooks.log"
        job = {"flags": flags, "rounds": settings.rounds, "micro_batches": micro_batches}
        pairs = emulated.call("reference_job:layer_seconds", log, ranks=ranks, **job)
        stock, added = (1000 * median(times) for times in ([s for s, _ in pairs], [ours - s for s, ours in pairs]))
        ratio = median(ours / s - 1 for s, ours in pairs)
        is_met = added <= (target or 0) or (ranks == 1 and ratio <= _TIMES_STOCK)
        result = "" if target is None else "met" if is_met else "**missed**"
        figures = {"Stock": stock, "Added": added, "Added over stock": ratio}
        table.rows.append({"Mode": name, **{key: f"{value:.2f}" for key, value in figures.items()}, "Result": result})
        table.measurements.append({"Mode": name, "seconds": pairs})
    return table
