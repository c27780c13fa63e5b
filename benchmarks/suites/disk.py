"""`optimizer.step()` with its state on disk, beside reading and writing the same bytes, and the RAM that it takes."""

from itertools import product

from benchmarks.race import Contender, race, started
from benchmarks.report import Table, Target
from benchmarks.settings import Settings
from benchmarks.shapes import transformer_shapes

BUCKET_MB = 32
PLACES = {"on the disk": False, "in the system's cache": True}
SPEED_TARGET = Target(0.8)
RAM_TARGET_BUCKETS = 16
# A step of a large model takes seconds, so it gets fewer rounds: this many parameters in all, and two rounds at least.
PARAMETERS_PER_RACE = 10**9


def run(settings: Settings) -> Table:
    table = Table(
        f"The bf16 step with `--offload_dir`, unclipped, in buckets of {BUCKET_MB} MiB, "
        "beside reading and writing the same bytes"
    )
    folder = (settings.output / "disk").absolute()
    folder.mkdir(exist_ok=True)
    report = settings.output.absolute() / "ram_bytes"
    first = None
    for size, (place, cached) in product(sorted(settings.sizes), PLACES.items()):
        options = {"directory": str(folder), "bucket_mb": BUCKET_MB, "cached": cached}
        ours = Contender("disk_state:OnDisk", {**options, "ram_report": str(report)})
        rival = Contender("disk_state:FilePass", options)
        shapes, rounds = transformer_shapes(size), min(settings.rounds, max(2, PARAMETERS_PER_RACE // size))
        with started(ours, shapes, settings) as our_turn, started(rival, shapes, settings) as their_turn:
            labels = {"Parameters": f"{size / 1e6:g}M", "Files": place, "Rounds": str(rounds)}
            table.add_race(labels, race(our_turn, their_turn, rounds), SPEED_TARGET)
        buckets = int(report.read_text()) / (BUCKET_MB * 2**20)
        ram = {"RAM for the state, buckets": f"{buckets:.1f}", "RAM target": "", "RAM result": ""}
        if first is None:
            first = buckets
        else:
            ram["RAM target"] = f"within {RAM_TARGET_BUCKETS} of {first:.1f}"
            ram["RAM result"] = "met" if abs(buckets - first) <= RAM_TARGET_BUCKETS else "**missed**"
        table.rows[-1].update(ram)
        table.measurements[-1]["ram_buckets"] = buckets
    return table
