"""Run an unedited training script, which then takes the flags of trainer_plugins."""

import argparse
import os
import runpy
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from trainer_plugins.commands import CommandError
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.recipes import command_line
from trainer_plugins.recipes.adoption import Adoption


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file, or a command such as paddleformers-cli")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="ARG", help="the script's arguments, and our flags")
    parser.epilog = (
        "Exits as the script does. On several ranks: "
        "python -m paddle.distributed.launch --nproc_per_node 2 python -m trainer_plugins run train.py --auto_dp"
    )


def run(options: argparse.Namespace) -> int:
    try:
        given = command_line.split(options.words)
    except ValueError as error:
        raise CommandError(str(error)) from error
    script = _module(options.script) if options.is_module else _file(options.script)
    sys.argv = [script, *given.theirs]
    patches = Patches()
    adoption = Adoption(given, patches)
    try:
        if options.is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if ending.code or {"-h", "--help"} & set(given.theirs):
            raise
    finally:
        patches.undo()
    if any(given.flags.values()) and not adoption.has_used_flags:
        raise CommandError(
            f"{options.script} made no Trainer in this process, so {given.ours[0]} did nothing. In a loop of your own, "
            "call trainer_plugins.offload(model, optimizer). If it starts other processes, start those with `run`."
        )
    return 0


def _file(name: str) -> str:
    path = name if Path(name).is_file() else shutil.which(name)
    if path is None:
        raise CommandError(f"There is no file or command {name!r}. For a module, write `run -m {name}`.")
    sys.path[0] = str(Path(path).resolve().parent)
    return path


def _module(name: str) -> str:
    if name.startswith("paddle.distributed.launch"):
        raise CommandError(
            "The launcher goes first: python -m paddle.distributed.launch ... python -m trainer_plugins run SCRIPT"
        )
    sys.path[0] = os.getcwd()
    if not find_spec(name.partition(".")[0]):
        raise CommandError(f"There is no module {name!r}. For a file, leave out -m.")
    return name
