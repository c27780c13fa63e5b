"""Train a tiny model with and without each feature on a device, and compare the results."""

import argparse
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TextIO

from trainer_plugins.commands import CommandError, verdicts
from trainer_plugins.commands.cases import CASES, Case

# Paddle reads these once, when it is imported. TF32 products would turn a last-bit difference into a visible one.
_VARIABLES = {"NVIDIA_TF32_OVERRIDE": "0"}
_QUIET_VARIABLES = {"GLOG_minloglevel": "2"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, gpu, npu, xpu or another type (default: the one that Paddle picks)")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="run the features whose name holds one of these")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the JSON report to this file")
    parser.add_argument("--verbose", action="store_true", help="show the logs of Paddle and the trainer on stderr")
    parser.epilog = (
        "Exits with 0 if all that ran agree, 1 if not, and 2 if it cannot start. On several ranks: "
        "python -m paddle.distributed.launch --nproc_per_node 2 python -m trainer_plugins check"
    )


def run(options: argparse.Namespace) -> int:
    cases = _chosen(options.only)
    if options.output and not options.output.parent.is_dir():
        raise CommandError(f"--output: the folder {options.output.parent} does not exist. Create it first.")
    for name, value in (_VARIABLES | ({} if options.verbose else _QUIET_VARIABLES)).items():
        os.environ.setdefault(name, value)
    with _own_stdout() as stdout, _logs(options.verbose):
        try:
            from trainer_plugins.commands import comparison, machine
        except ImportError as error:
            raise CommandError(str(error)) from error

        ranks = machine.start(options.device)
        facts, rows = machine.describe(ranks), []
        # Lines appear as they are known, so that a run which takes the process down is the one after the last.
        show = partial(print, file=sys.stderr if options.json else stdout, flush=True) if ranks.rank == 0 else str
        show(verdicts.heading(facts))
        for row in comparison.compare(cases, ranks):
            rows.append(row)
            show(verdicts.line(row))
        show(verdicts.summary(rows))
        report = json.dumps({**facts, "passed": verdicts.passed(rows), "features": list(map(asdict, rows))}, indent=2)
        if ranks.rank == 0 and options.json:
            print(report, file=stdout, flush=True)
        if ranks.rank == 0 and options.output:
            options.output.write_text(report + "\n", encoding="utf-8")
        if ranks.count > 1:
            ranks.numbers(0)  # the launcher ends every rank once one has failed, so all wait for the report
    return 0 if verdicts.passed(rows) else 1


def _chosen(texts: list[str] | None) -> list[Case]:
    for text in texts or ():
        if not any(text in case.name for case in CASES):
            raise CommandError(f"No feature has {text!r} in its name. They are: {'; '.join(c.name for c in CASES)}.")
    return [case for case in CASES if not texts or any(text in case.name for text in texts)]


@contextmanager
def _own_stdout() -> Iterator[TextIO]:
    """Yields the real stdout. What anyone else prints there, C++ included, goes to stderr."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as stdout:
        os.dup2(2, 1)
        try:
            yield stdout
        finally:
            sys.stdout.flush()
            os.dup2(stdout.fileno(), 1)


@contextmanager
def _logs(verbose: bool) -> Iterator[None]:
    with warnings.catch_warnings():
        if not verbose:
            warnings.simplefilter("ignore")
            logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)
