"""`optimizer.step()` with compact state, beside DeepSpeed's fastest form and beside our own exact state."""

from benchmarks.race import Contender, race, started
from benchmarks.report import Table, Target
from benchmarks.settings import Settings
from benchmarks.shapes import transformer_shapes
from benchmarks.suites.offload import peer


def in_memory(dtype: str, clip: bool, bits: int) -> Contender:
    return Contender("paddle_adamw:Offloaded", {"dtype": dtype, "clip": clip, "bits": bits})


def on_disk(settings: Settings, bits: int) -> Contender:
    folder = (settings.output / "disk").absolute()
    folder.mkdir(exist_ok=True)
    options = {"directory": str(folder), "bucket_mb": 32, "cached": False, "ram_report": str(folder / "ram_bytes")}
    return Contender("disk_state:OnDisk", {**options, "bits": bits})


def run(settings: Settings) -> Table:
    table = Table("The optimizer step with `--offload_state_bits`")
    races = [
        (
            "bf16, clipped",
            "DeepSpeed with scale and cast folded in",
            peer("deepspeed_adam:Bfloat16Folded"),
            {bits: (in_memory("bfloat16", True, bits), target) for bits, target in ((16, 1.45), (8, 1.9))},
        ),
        (
            "fp32",
            "our 32 bits",
            in_memory("float32", False, 32),
            {bits: (in_memory("float32", False, bits), target) for bits, target in ((16, 1.25), (8, 1.3))},
        ),
        ("bf16, state on the disk", "our 32 bits", on_disk(settings, 32), {8: (on_disk(settings, 8), 2.0)}),
    ]
    for size in settings.sizes:
        for step, name, rival, ours in races:
            with started(rival, transformer_shapes(size), settings) as their_turn:
                for bits, (contender, target) in ours.items():
                    labels = {"Parameters": f"{size / 1e6:g}M", "Step": step, "Bits": str(bits), "Beside": name}
                    with started(contender, transformer_shapes(size), settings) as our_turn:
                        table.add_race(labels, race(our_turn, their_turn, settings.rounds), Target(target))
    return table
