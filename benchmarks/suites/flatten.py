"""`optimizer.step()` with `NpuFlattenCallback` on the CPU, over the many small tensors of an adapter."""

from benchmarks.race import Contender, race, started
from benchmarks.report import Table, Target
from benchmarks.settings import Settings

SHAPES = [(8, 576)] * 448

RACES = [
    ("clipped", True, "stock AdamW", Contender("paddle_adamw:Stock", {"clip": True}), Target(12.0)),
    ("no clipping", False, "stock AdamW", Contender("paddle_adamw:Stock"), Target(6.0)),
    ("no clipping", False, "Paddle's `use_multi_tensor` Adam", Contender("paddle_adamw:MultiTensor"), Target(1.0)),
    ("no clipping", False, "torch's fused AdamW", Contender("torch_adamw:Separate", {}, True), Target(1.0)),
]


def run(settings: Settings) -> Table:
    table = Table("The optimizer step with `--flatten_param_grads`, on 448 tensors of shape [8, 576]")
    for step, clip, name, rival, target in RACES:
        ours = Contender("paddle_adamw:Flattened", {"clip": clip})
        with started(ours, SHAPES, settings) as our_turn, started(rival, SHAPES, settings) as their_turn:
            table.add_race({"Step": step, "Beside": name}, race(our_turn, their_turn, settings.rounds), target)
    return table
