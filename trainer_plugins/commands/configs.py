"""Finds and reads a model's `config.json`."""

import json
from pathlib import Path
from typing import Any

from trainer_plugins.commands import CommandError


def read(model: str) -> dict[str, Any]:
    """`model` is the file, its folder, or a name on the Hugging Face hub, from which only that file is fetched."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not (path.exists() or path.is_absolute() or path.suffix == ".json" or model.startswith(".")):
        path = _download(model)
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}. Give a config.json or its folder.") from error
    except ValueError as error:
        raise CommandError(f"{path} is not JSON: {error}. Give the model's config.json.") from error
    if not isinstance(config, dict):
        raise CommandError(f"{path} holds no JSON object. Give the model's config.json.")
    return config


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import, and `--help` has to answer at once

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the types differ between releases of the client
        raise CommandError(
            f"{name!r} is no file or folder, and the Hugging Face hub gave no config.json for it "
            f"({type(error).__name__}). Check the name, log in for a gated model, or give the file."
        ) from error
