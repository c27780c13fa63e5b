"""Whether `--offload_auto` keeps within each cap while the batches grow, and still trains as stock does."""

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings
from benchmarks.suites.auto_speed import CAPS_MIB

SMALLEST_CAP_MIB = {"bfloat16": 24, "float32": 48}


def run(settings: Settings) -> Table:
    table = Table("The deep Llama with `--offload_auto`, on 2 by 32 tokens and then 2 by 128: its distance from stock")
    found = {}
    for dtype, smallest in SMALLEST_CAP_MIB.items():
        caps = [cap * 2**20 for cap in CAPS_MIB if cap >= smallest]
        gaps = emulated.call("growing_batches:gaps", settings.output / "auto_memory.log", dtype=dtype, caps=caps)
        found[dtype] = dict(zip(caps, gaps, strict=True))
    for cap in CAPS_MIB:
        gaps = {dtype: by_cap[cap * 2**20] for dtype, by_cap in found.items() if cap * 2**20 in by_cap}
        texts = {dtype: "**out of memory**" if gap is None else f"{gap:.1e}" for dtype, gap in gaps.items()}
        table.rows.append({"Cap, MiB": str(cap), **dict.fromkeys(found, ""), **texts})
        table.measurements.append({"cap_mib": cap, **gaps})
    return table
