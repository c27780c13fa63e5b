"""Print what an example would read from a file, as one JSON value a line. It loads neither Paddle nor a model."""

import argparse
import json
import sys

from toolkit.files import DataError, FileArguments
from toolkit.tasks import read_causal, read_labelled, read_preferences

READERS = {"causal": read_causal, "classify": read_labelled, "dpo": read_preferences}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=READERS)
    parser.add_argument("train_file")
    parser.add_argument("--columns", nargs="+", help="the input and target columns, by name or by number")
    parser.add_argument("--encoding", default=FileArguments.encoding, help="such as cp1252 or utf-16 (default: UTF-8)")
    options = parser.parse_args()
    sys.stdout.reconfigure(encoding="utf-8")
    try:
        for item in READERS[options.task](FileArguments(options.train_file, options.columns, options.encoding)):
            print(json.dumps(item, ensure_ascii=False))
    except DataError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
