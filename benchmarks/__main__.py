"""Run benchmark suites, print their tables as Markdown, and save every measurement as JSON."""

import argparse
import importlib
import os
import pkgutil
from pathlib import Path

from benchmarks import chart, suites
from benchmarks.report import describe_machine
from benchmarks.settings import Settings

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def size(text: str) -> int:
    """Read a number of parameters, such as 50M, 1.5B or 2e6."""
    return int(float(text.upper().replace("M", "e6").replace("B", "e9")))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of: {', '.join(SUITES)} (default: all)")
    parser.add_argument("--sizes", nargs="+", type=size, default=[size("50M"), size("500M")], help="default: 50M 500M")
    parser.add_argument("--rounds", type=int, default=6, help="turns for each contender (default: %(default)s)")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="selects rows of auto_speed, busy, hooks and limits by name",
    )
    parser.add_argument("--peers", type=Path, default=".venv-peers", help="their environment (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="build/benchmarks", help="default: %(default)s")
    parser.add_argument(
        "--chart", type=Path, default="docs/chart.png", help="the other pictures go beside it (default: %(default)s)"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"there is no suite named {unknown[0]}. Choose from: {', '.join(SUITES)}.")
    if args.rounds < 1 or min(args.sizes) < 1:
        parser.error("--rounds and --sizes must be positive.")
    if not (args.peers / "bin/python").exists():
        parser.error(f"{args.peers} holds no Python environment. Run `make bench`, which makes one, or pass --peers.")

    settings = Settings(args.sizes, args.rounds, len(os.sched_getaffinity(0)), args.peers, args.output, args.rows)
    settings.output.mkdir(parents=True, exist_ok=True)
    machine = describe_machine(settings.threads)
    for name in args.suites:
        table = importlib.import_module(f"benchmarks.suites.{name}").run(settings)
        if not table.rows:
            parser.error(f"no row of {name} holds any of --rows. docs/benchmarks.md has their names.")
        table.save(settings.output / f"{name}.json", machine)
        print(f"\n{table.markdown()}\n{machine}.")
    is_complete = all((settings.output / f"{name}.json").exists() for name in chart.SUITES)
    if is_complete and set(chart.SUITES) & set(args.suites):
        chart.draw(settings.output, args.chart)
    if "long_sequences" in args.suites:
        chart.draw_long_sequences(settings.output, args.chart.with_name("long_sequences.png"))
    if "step" in args.suites:
        chart.draw_step(settings.output / "step_trace.json", args.chart.with_name("step.png"))


if __name__ == "__main__":
    main()
