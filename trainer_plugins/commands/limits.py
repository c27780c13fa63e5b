"""The largest model that `plan` takes. Each limit is above any real model's, and stops a damaged file early."""

from trainer_plugins.commands import CommandError

JSON_BYTES = 32 << 20  # of a config.json, and of all headers together
LAYERS = 1024
TENSORS = 250_000  # Kimi K2 has 140,000 with its scales
NUMBER = 1 << 27  # any size in a config.json: the longest contexts have 10 million positions
PARAMETERS = 10**14
BUILDING_SECONDS, BUILDING_BYTES = 120, 1792 << 20  # for a trainer to build the model, with no weights


def check(found: int, most: int, what: str) -> None:
    if found > most:
        raise CommandError(f"The model has {found:,} {what}, and plan takes up to {most:,}. Check its files.")
