"""Finds and reads a model's `config.json`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer_plugins.commands import CommandError, limits

Config = Mapping[str, Any]


def read(model: str) -> dict[str, Any]:
    """`model` is the file, its folder, or a name on the Hugging Face hub, from which only that file is fetched."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not (path.exists() or path.is_absolute() or path.suffix == ".json" or model.startswith(".")):
        path = _download(model)
    try:
        with path.open("rb") as stream:
            text = stream.read(limits.JSON_BYTES + 1)
        if len(text) > limits.JSON_BYTES:
            raise CommandError(f"{path} is larger than {limits.JSON_BYTES >> 20} MiB. Give the model's config.json.")
        config = json.loads(text)
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}. Give a config.json or its folder.") from error
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not JSON: {error}. Give the model's config.json.") from error
    if not isinstance(config, dict):
        raise CommandError(f"{path} holds no JSON object. Give the model's config.json.")
    return config


def number(config: Config, *names: str, default: int | None = None, least: int = 1, most: int = limits.NUMBER) -> int:
    """The first of these settings that is given."""
    name = next((name for name in names if config.get(name) is not None), None)
    value = config[name] if name else default
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        found = "missing" if value is None else f"{value!r:.60}"
        raise CommandError(
            f"{name or names[0]} is {found} in the model's config.json. It has to be a whole number from {least} to "
            f"{most:,}."
        )
    return value


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import, and `--help` has to answer at once

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the types differ between releases of the client
        raise CommandError(
            f"{name!r} is no file or folder, and the Hugging Face hub gave no config.json for it "
            f"({type(error).__name__}). Check the name, log in for a gated model, or give the file."
        ) from error
