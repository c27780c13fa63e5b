"""The output layer and the loss in pieces on the CPU, beside the whole logits."""

from benchmarks.race import Contender, race, started
from benchmarks.report import Table, Target
from benchmarks.settings import Settings

SHAPES = [(2048, 576), (576, 49152)]  # SmolLM2-135M's, for 2,048 tokens
# The share of the labels that is ignored, and the most that our time may be of stock's.
RACES = {"all": (0.0, 1.1), "three quarters ignored": (0.75, 0.4)}


def run(settings: Settings) -> Table:
    table = Table("The output layer and the loss, forward and backward, for 2,048 tokens and 49,152 words")
    for labels, (ignored, most) in RACES.items():
        ours, stock = (Contender(f"output_layer:{kind}", {"ignored": ignored}) for kind in ("InPieces", "Stock"))
        with started(ours, SHAPES, settings) as our_turn, started(stock, SHAPES, settings) as their_turn:
            table.add_race({"Labels": labels}, race(our_turn, their_turn, settings.rounds), Target(1 / most))
    return table
