"""Sizes as users type them."""

import re

_UNITS = {"": 1, "B": 1} | {
    f"{letter}{ending}": base**power
    for power, letter in enumerate("KMGT", 1)
    for ending, base in (("", 1000), ("B", 1000), ("IB", 1024))
}


def parse_size(text: str | int) -> int:
    """In bytes: "24GB" is decimal, and "24GiB" is binary."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([A-Z]*)", str(text).strip().upper())
    # A bare number is far more often a forgotten unit than a count of so few bytes.
    if not match or match[2] not in _UNITS or (not match[2] and 0 < float(match[1]) < 2**16):
        raise ValueError(f"{text!r} is not a size. Write one with its unit, such as 24GB or 22.5GiB.")
    return int(float(match[1]) * _UNITS[match[2]])
