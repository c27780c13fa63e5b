"""Results as Markdown for people and as JSON for programs."""

import json
import platform
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.race import Race, Turn


@dataclass(frozen=True)
class Target:
    ratio: float
    miss_below: float | None = None
    """Set where the aim is to draw level: a ratio from here up to the target is neither met nor missed."""

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x" + (f" (miss under {self.miss_below:.2f}x)" if self.miss_below else "")

    def verdict(self, ratio: float) -> str:
        if ratio >= self.ratio:
            return "met"
        return "within margin" if self.miss_below and ratio >= self.miss_below else "**missed**"


@dataclass
class Table:
    title: str
    rows: list[dict[str, str]] = field(default_factory=list)
    measurements: list[dict[str, Any]] = field(default_factory=list)

    def add_race(self, labels: dict[str, str], race: Race, target: Target | None) -> None:
        self.rows.append(
            {
                **labels,
                "Ours, ms (busy cores)": summarize(race.ours),
                "Theirs, ms (busy cores)": summarize(race.theirs),
                "Speed ratio (range)": f"{race.ratio:.2f}x ({min(race.ratios):.2f} to {max(race.ratios):.2f})",
                "Target": str(target) if target else "none",
                "Result": target.verdict(race.ratio) if target else "",
            }
        )
        self.measurements.append({**labels, "ratio": race.ratio, **asdict(race)})

    def markdown(self) -> str:
        header = list(self.rows[0])
        lines = [header, ["---"] * len(header), *(row.values() for row in self.rows)]
        return f"## {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def save(self, path: Path, machine: str) -> None:
        path.write_text(json.dumps({"machine": machine, **asdict(self)}, indent=2) + "\n")


def summarize(turns: list[Turn]) -> str:
    seconds = statistics.median(turn.seconds for turn in turns)
    return f"{seconds * 1000:.{1 if seconds > 0.01 else 2}f} ({statistics.median(turn.cores for turn in turns):.1f})"


def describe_machine(threads: int) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {threads} threads"
