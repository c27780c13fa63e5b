"""A pass over a frozen base in files, beside a plain sequential read of them."""

import tempfile
from pathlib import Path

from benchmarks.contenders import base_in_files
from benchmarks.race import Contender, race, started
from benchmarks.report import Table, Target
from benchmarks.settings import Settings

LAYERS = 16


def run(settings: Settings) -> Table:
    table = Table("Reading a frozen base from the disk and uploading it, beside only reading it")
    with tempfile.TemporaryDirectory(dir=settings.output.absolute()) as folder:
        size = base_in_files.write(Path(folder), LAYERS)
        ours, plain = (Contender(f"base_in_files:{kind}", {"folder": folder}) for kind in ("Streamed", "Sequential"))
        with started(ours, [], settings) as our_turn, started(plain, [], settings) as their_turn:
            labels = {"Files, GiB": f"{size / 2**30:.2f}"}
            table.add_race(labels, race(our_turn, their_turn, settings.rounds), Target(0.85))
    return table
