"""The trainer's whole step on two CPU ranks with `--auto_dp`, beside the trainer's own data parallelism."""

from typing import Any

from benchmarks.race import Contender, race, started
from benchmarks.report import Table, Target
from benchmarks.settings import Settings
from benchmarks.shapes import count, transformer_shapes

RANKS = 2
SHAPES = transformer_shapes(20_000_000)
# Short, so that the reduction and the optimizer are a large part of the step.
TOKENS = 16

RACES = [
    (0, "`DataParallel`", {}, Target(1.0)),
    (1, "`--sharding stage1`", {"sharding": "stage1", "sharding_parallel_degree": RANKS}, Target(1.0)),
]


def trainer(name: str, **flags: Any) -> Contender:
    return Contender(f"paddlenlp_trainer:{name}", {"tokens": TOKENS, **flags}, ranks=RANKS)


def run(settings: Settings) -> Table:
    table = Table(
        f"Whole step on {RANKS} CPU ranks: a Llama of {count(SHAPES) / 1e6:.0f}M parameters, "
        f"one thread and {TOKENS} tokens a rank"
    )
    for level, name, flags, target in RACES:
        ours, rival = trainer("AutoDP", auto_dp_sharding_level=level), trainer("Stock", **flags)
        with started(ours, SHAPES, settings) as our_turn, started(rival, SHAPES, settings) as their_turn:
            labels = {"`--auto_dp` level": str(level), "Beside": name}
            table.add_race(labels, race(our_turn, their_turn, settings.rounds), target)
    return table
