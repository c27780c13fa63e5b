"""Run a training script with our flags, check them on a device, or plan the memory of a model."""

import argparse
import sys
from collections.abc import Sequence

from trainer_plugins.commands import CommandError, check, plan, run_script


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer_plugins", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in {"run": run_script, "check": check, "plan": plan}.items():
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(own)
        if command is not run_script:
            own.add_argument("--json", action="store_true", help="print one JSON object and nothing else on stdout")
        own.set_defaults(run=command.run)
    options = parser.parse_args(argv)
    try:
        return options.run(options)
    except CommandError as error:
        print(f"{parser.prog} {options.command}: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
