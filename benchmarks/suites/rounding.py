"""Rounding one bf16 matrix on the CPU, beside bitsandbytes."""

from benchmarks.race import Contender, race, started
from benchmarks.report import Table, Target
from benchmarks.settings import Settings

SHAPES = [(4096, 14336)]  # the largest of Llama-3 8B's layers
RACES = [(4, "quantize_4bit"), (8, "quantize_blockwise"), (8, "int8_vectorwise_quant")]


def run(settings: Settings) -> Table:
    table = Table("Rounding a bf16 matrix of 4,096 by 14,336")
    for bits, function in RACES:
        ours = Contender("rounded_weights:Rounding", {"bits": bits})
        peer = Contender("bits_and_bytes:Quantising", {"function": function}, in_peer_environment=True)
        with started(ours, SHAPES, settings) as our_turn, started(peer, SHAPES, settings) as their_turn:
            labels = {"Bits": str(bits), "Beside bitsandbytes'": f"`{function}`"}
            table.add_race(labels, race(our_turn, their_turn, settings.rounds), Target(2))
    return table
