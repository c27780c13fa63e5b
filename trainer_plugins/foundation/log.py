"""The package's logger, and the wording of sizes."""

import logging

logger = logging.getLogger("trainer_plugins")
logger.setLevel(logging.INFO)

_console = logging.StreamHandler()
_console.setFormatter(logging.Formatter("[trainer_plugins] %(message)s"))
_console.addFilter(lambda _: not logging.getLogger().handlers)  # a program that set up logging prints the line itself
logger.addHandler(_console)


def size_text(count: float) -> str:
    """A number of bytes in the largest binary unit that keeps it at 1 or more."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.2f} {unit}"
    return f"{count:.0f} bytes"
