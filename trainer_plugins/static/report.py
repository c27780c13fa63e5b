"""What a rewrite did."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    moved: list[str] = field(default_factory=list)  # parameters, by name
    left: dict[str, str] = field(default_factory=dict)  # the other parameters, each with the reason

    def __str__(self) -> str:
        reasons = [f"; left {count} because {reason}" for reason, count in Counter(self.left.values()).items()]
        return f"Rewrote {len(self.moved)} parameters{''.join(reasons)}."
