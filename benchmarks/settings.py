"""What the command line tells every suite."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    sizes: list[int]
    rounds: int
    threads: int
    peers: Path
    output: Path
    rows: list[str]

    def selects(self, row: str) -> bool:
        return not self.rows or any(text in row for text in self.rows)
