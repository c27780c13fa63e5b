"""The rows of `check`'s report, and their wording."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer_plugins.foundation.log import size_text

SAME, DIFFERENT, CRASHED, SKIPPED = "same", "different", "crashed", "skipped"
_COLUMNS = "{:<38}{:<11}{:>10}{:>20}{:>10}{:>10}"


@dataclass
class Row:
    name: str
    result: str
    reason: str | None = None
    difference: float | None = None  # of the tensor that is furthest from stock, relative to its norm
    tolerance: float | None = None
    device_bytes: int | None = None
    stock_device_bytes: int | None = None
    step_seconds: float | None = None
    stock_step_seconds: float | None = None


def passed(rows: Sequence[Row]) -> bool:
    """A report in which nothing ran has verified nothing, and does not pass."""
    return {row.result for row in rows} - {SKIPPED} == {SAME}


def heading(facts: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    where = f"Device {facts['device']}, {facts['ranks']} rank(s), {facts['trainer']} trainer, {facts['platform']}"
    titles = _COLUMNS.format("Feature", "Result", "Difference", "Memory saved", "Step ms", "Stock ms")
    speeds = facts["speeds"]
    measured = f"Host update {speeds['host_update'] / 1e9:.1f} GB/s" if speeds["host_update"] else "No host update"
    if speeds["link_up"]:
        measured += f"; link {speeds['link_up'] / 1e9:.1f} GB/s up and {speeds['link_down'] / 1e9:.1f} down"
        measured += f"; host memory is {'pinned' if speeds['pinned'] else 'not pinned'}"
    return f"{versions}\n{where}\n{measured}\n\n{titles}"


def line(row: Row) -> str:
    result = row.result if row.result in (SAME, SKIPPED) else row.result.upper()
    if row.step_seconds is None or row.stock_step_seconds is None:
        return _COLUMNS.format(row.name, result, row.reason, "", "", "").rstrip()
    difference = "-" if row.difference is None else f"{row.difference:.1e}"
    times = f"{row.step_seconds * 1e3:.1f}", f"{row.stock_step_seconds * 1e3:.1f}"
    text = _COLUMNS.format(row.name, result, difference, _saved(row), *times)
    return f"{text}  {row.reason}" if row.reason else text


def summary(rows: Sequence[Row]) -> str:
    counts = ", ".join(f"{count} {result}" for result, count in Counter(row.result for row in rows).items())
    if all(row.result == SKIPPED for row in rows):
        return f"\nFAILED: nothing could run ({counts})."
    return f"\n{'Passed' if passed(rows) else 'FAILED'}: {counts}."


def _saved(row: Row) -> str:
    if row.device_bytes is None or not row.stock_device_bytes:
        return "-"
    saved = row.stock_device_bytes - row.device_bytes
    return f"{'-' * (saved < 0)}{size_text(abs(saved))} ({round(100 * saved / row.stock_device_bytes)}%)"
