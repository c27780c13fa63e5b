"""`optimizer.step()` with `OffloadCallback` on the CPU, beside other AdamW steps that do the same work."""

import sys
from typing import NamedTuple

from benchmarks.race import Contender, race, started
from benchmarks.report import Table, Target
from benchmarks.settings import Settings
from benchmarks.shapes import transformer_shapes


class Rival(NamedTuple):
    name: str
    contender: Contender
    target: Target | None


def ours(dtype: str, clip: bool) -> Contender:
    return Contender("paddle_adamw:Offloaded", {"dtype": dtype, "clip": clip})


def peer(workload: str) -> Contender:
    return Contender(workload, in_peer_environment=True)


LEVEL = Target(1.0, miss_below=0.9)
STEPS = [
    (
        "fp32, clipped",
        ours("float32", clip=True),
        [Rival("stock AdamW", Contender("paddle_adamw:Stock", {"clip": True}), Target(4.0))],
    ),
    (
        "fp32",
        ours("float32", clip=False),
        [
            Rival("DeepSpeedCPUAdam", peer("deepspeed_adam:Float32"), LEVEL),
            Rival("torch's fused AdamW", peer("torch_adamw:Fused"), LEVEL),
            Rival("reading and writing the same bytes", Contender("memory_pass:MemoryPass"), Target(0.9)),
        ],
    ),
    (
        "bf16, clipped",
        ours("bfloat16", clip=True),
        [
            Rival("DeepSpeed's norm, scale, step and cast", peer("deepspeed_adam:Bfloat16"), Target(1.35)),
            Rival("DeepSpeed with scale and cast folded in", peer("deepspeed_adam:Bfloat16Folded"), None),
        ],
    ),
]


def run(settings: Settings) -> Table:
    table = Table("The optimizer step with `--offload_optimizer`")
    for size in settings.sizes:
        for step, contender, rivals in STEPS:
            with started(contender, transformer_shapes(size), settings) as our_turn:
                for rival in rivals:
                    labels = {"Parameters": f"{size / 1e6:g}M", "Step": step, "Beside": rival.name}
                    print(" / ".join(labels.values()), file=sys.stderr)
                    with started(rival.contender, transformer_shapes(size), settings) as their_turn:
                        table.add_race(labels, race(our_turn, their_turn, settings.rounds), rival.target)
    return table
