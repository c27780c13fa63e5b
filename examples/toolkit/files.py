"""Reads the records of a JSONL, JSON, CSV, TSV or text file. It imports only the standard library."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

Layout = tuple[str, ...]  # the names of the columns that a task can train on

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_TEXT = (".txt", ".md")
_SEPARATORS = ",;\t|"
_ROWS_TO_SEARCH = 30
_FENCE = re.compile(r"\A(\s*)```\w* *(\n.*\n)```\s*\Z", re.DOTALL)
_NOT_SPACE = re.compile(r"\S")

csv.field_size_limit(2**31 - 1)


class DataError(ValueError):
    """The data cannot be used. The message names the cause and the remedy."""


@dataclass
class FileArguments:
    train_file: str = field(default=None, metadata={"help": "A JSONL, JSON, CSV, TSV or text file to train on."})
    columns: list[str] = field(
        default=None, metadata={"help": "The input and target columns, by name. Without a header, by number: 1 2."}
    )
    encoding: str = field(default="utf-8-sig", metadata={"help": "The file's encoding, such as cp1252 or utf-16."})


@dataclass(frozen=True)
class Record:
    place: str  # such as "train.csv, line 3"
    layout: Layout
    fields: dict[str, Any]

    def text(self, name: str) -> str:
        return self.as_text(self.fields.get(name), name)

    def as_text(self, value: Any, name: str) -> str:
        if isinstance(value, list | dict):
            raise DataError(f"{self.place}: {name!r} is a list or an object. Give it one text.")
        if value is None or not str(value).strip():
            raise DataError(f"{self.place} has no {name!r}. Fill it in or remove the row.")
        return _normalized(str(value))


def read_records(file: FileArguments, layouts: Sequence[Layout]) -> list[Record]:
    """Each record has the first of `layouts` that fits. With `("text",)` among them, a text file is one record."""
    path = Path(file.train_file).expanduser()
    suffix = path.suffix.lower()
    if suffix not in (*_JSON, *_TABLES, *_TEXT):
        raise DataError(f"{path}: this file type is not read. Save it as .jsonl, .json, .csv, .tsv or .txt.")
    content = _read(path, file.encoding)
    if file.columns:
        sizes = sorted({len(layout) for layout in layouts})
        if len(file.columns) not in sizes:
            raise DataError(f"--columns takes {' or '.join(map(str, sizes))} names, with a space between them.")
        layouts = [tuple(map(_name, file.columns))]
    if not content.strip():
        records = []
    elif suffix in _TEXT and ("text",) in layouts and not _starts_with_header(content, layouts):
        text = "\n".join(line.rstrip() for line in content.split("\n")).strip("\n")
        records = [Record(str(path), ("text",), {"text": text})]
    else:
        content = _FENCE.sub(r"\1\2", content)  # line numbers stay as they are
        records = list((_json_records if suffix in _JSON else _table_records)(path, content, layouts))
    if not records:
        raise DataError(f"{path} has no rows of data.")
    return records


def _read(path: Path, encoding: str) -> str:
    try:
        content = path.read_text(encoding=encoding)
    except UnicodeError as error:
        raise DataError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding: "
            "--encoding cp1252, gb18030 or utf-16, for instance."
        ) from None
    except (OSError, LookupError) as error:
        raise DataError(f"Cannot read {path}: {error}") from None
    if "\0" in content:
        line = content.count("\n", 0, content.index("\0")) + 1
        raise DataError(f"{path}, line {line} has a NUL character. Remove it, or name the file's --encoding.")
    return content


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def _name(column: str) -> str:
    return unicodedata.normalize("NFKC", column).strip().casefold()


def _fit(names: Sequence[str], layouts: Sequence[Layout]) -> Layout:
    return next((layout for layout in layouts if set(layout) <= set(names)), ())


def _wanted(layouts: Sequence[Layout]) -> str:
    return " or ".join(" + ".join(layout) for layout in layouts)


def _record(place: str, names: Sequence[str], values: Sequence[Any], layouts: Sequence[Layout]) -> Record:
    layout = _fit(names, layouts)
    if not layout:
        raise DataError(f"{place} has the keys {names}, not {_wanted(layouts)}. Name yours with --columns.")
    for name in layout:
        if names.count(name) > 1:
            raise DataError(f"{place}: two columns are called {name!r}. Rename one.")
    return Record(place, layout, dict(zip(names, values, strict=False)))


def _json_records(path: Path, content: str, layouts: Sequence[Layout]) -> Iterator[Record]:
    """One array, or one object after another. The suffix does not tell: PaddleNLP's `.json` files are JSONL."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(content, end):
        line += content.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            near = content[max(start, error.pos - 20) : error.pos + 20]
            raise DataError(
                f"{path}, line {error.lineno} is not JSON near {near!r}: {error.msg}. "
                "JSON has no comments, single quotes or trailing commas."
            ) from None
        is_array = isinstance(value, list)
        for number, item in enumerate(value if is_array else [value], 1):
            place = f"{path}, item {number}" if is_array else f"{path}, line {line}"
            if not isinstance(item, dict):
                raise DataError(f"{place} is not an object. Write one with the keys {_wanted(layouts)}.")
            yield _record(place, [_name(key) for key in item], list(item.values()), layouts)


def _first_rows(content: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Line by line, so that a stray quote in a title cannot swallow the header."""
    lines = ((number, line) for number, line in enumerate(io.StringIO(content), 1) if line.strip())
    for number, line in islice(lines, _ROWS_TO_SEARCH):
        yield number, [_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _starts_with_header(content: str, layouts: Sequence[Layout]) -> bool:
    return any(len(_fit(next(_first_rows(content, separator))[1], layouts)) > 1 for separator in _SEPARATORS)


def _header(path: Path, content: str, layouts: Sequence[Layout]) -> tuple[int, list[str], str]:
    """The header's line, its names and the separator: the first row that has the most of the wanted names."""
    usual = _TABLES.get(path.suffix.lower(), "\t")
    if all(name.isdecimal() for name in layouts[0]):  # no header: the columns are named by their numbers
        separator = usual if usual in content.lstrip().partition("\n")[0] else ";"
        width = len(next(_first_rows(content, separator))[1])
        if not all(1 <= int(name) <= width for name in layouts[0]):
            raise DataError(f"{path} has {width} column(s), so --columns must be from 1 to {width}.")
        return 0, [str(number) for number in range(1, width + 1)], separator
    rows = [(line, names, mark) for mark in usual + _SEPARATORS for line, names in _first_rows(content, mark)]
    line, names, separator = max(rows, key=lambda row: (len(_fit(row[1], layouts)), -row[0], len(row[1])))
    if not _fit(names, layouts):
        raise DataError(
            f"{path} has no header with {_wanted(layouts)}. It starts with {[name[:40] for name in names]}. "
            "Name your columns with --columns, or number them if there is no header: --columns 1 2."
        )
    return line, names, separator


def _table_records(path: Path, content: str, layouts: Sequence[Layout]) -> Iterator[Record]:
    header_line, names, separator = _header(path, content, layouts)
    while not names[-1]:
        names.pop()
    lines = islice(io.StringIO(content), header_line, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    place = f"{path}, line {header_line + 1}"
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise DataError(
                    f"{place} has {len(cells)} fields, not {len(names)}. "
                    f"Put double quotes around a text that holds {separator!r}."
                )
            is_header_again = [_name(cell) for cell in cells[: len(names)]] == names  # as in joined files
            if any(cells) and not is_header_again:
                yield _record(place, names, cells, layouts)
            place = f"{path}, line {header_line + reader.line_num + 1}"
    except csv.Error as error:
        raise DataError(
            f"{place} has a stray double quote ({error}). Put quotes around the whole text, and double those in it."
        ) from None
