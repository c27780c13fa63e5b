import json
import subprocess
import sys
from pathlib import Path

import pytest
from toolkit import python_docs
from toolkit.files import DataError, FileArguments
from toolkit.splits import hold_out, hold_out_by_class
from toolkit.tasks import exchange, read_causal, read_labelled, read_preferences

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [("Good, really", "pos"), ("Bad café", "neg"), ("NA", "pos")]
CLEAN = 'text,label\n"Good, really",pos\nBad café,neg\nNA,pos\n'
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


@pytest.fixture
def file(tmp_path):
    def write(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return FileArguments(str(tmp_path / name), **options)

    return write


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("windows.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("mac.csv", CLEAN.replace("\n", "\r").replace("é", "e\u0301")),
        ("title.csv", '"Reviews, 12 inch\nText\n\n' + CLEAN),
        ("excel.csv", "sep=;\nText ;LABEL;\nGood, really;pos;\n;;\nBad café;neg;\nNA;pos;\n;;\n"),
        ("typed.csv", 'label, text\npos, "Good, really"\n  \nneg, Bad\xa0café \nPos., NA'),
        ("pandas.csv", ',text,label\n0,"Good, really",pos\n1,Bad café,neg\n2,NA,pos\n'),
        ("joined.csv", CLEAN.replace("NA", "text,label\nNA")),
        ("fenced.csv", f"```csv\n{CLEAN}```\n"),
        ("tabs.txt", "text\tlabel\nGood, really\tpos\nBad café\tneg\nNA\tpos\n"),
        ("array.jsonl", json.dumps(OBJECTS, indent=2)),
        ("lines.json", "\n\n".join(map(json.dumps, OBJECTS)).replace("text", "Text")),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(file, name, content):
    assert read_labelled(file(name, content)) == ROWS


def test_options_settle_what_the_file_does_not_say(file):
    assert read_labelled(file("a.csv", CLEAN.encode("utf-16"), encoding="utf-16")) == ROWS
    assert read_labelled(file("a.csv", CLEAN.replace("text,label", "Review,Mood"), columns=["review", "Mood"])) == ROWS
    assert read_labelled(file("a.tsv", "pos\tGood, really\nneg\tBad café\npos\tNA", columns=["2", "1"])) == ROWS


def test_numbers_are_classes_too(file):
    content = '{"text": "a", "label": 0}\n{"text": "b", "label": 1.0}\n{"text": "c", "label": "1"}'
    assert read_labelled(file("a.jsonl", content)) == [("a", "0"), ("b", "1"), ("c", "1")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "--encoding"),
        ("a.csv", CLEAN.encode("utf-16"), "--encoding"),
        ("a.csv", CLEAN + "Fine, thanks,pos\n", "line 5 has 3 fields"),
        ("a.csv", CLEAN + '"Open,pos\nmore,neg\n', "line 5 has a stray double quote"),
        ("a.csv", "Title\n" + CLEAN + '"two\nlines",pos\nunlabelled,\n', "line 8 has no 'label'"),
        ("a.csv", "review,mood\na,b\n", "no header with .*'review', 'mood'.*--columns"),
        ("a.csv", "text,label,Label\na,b,c\n", "two columns are called 'label'"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\na,pos\nb,Pos\n", "two classes"),
        ("a.xlsx", CLEAN, "Save it as"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n\n{"text": "a",}', "line 3 is not JSON"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text": "a", "label": NaN}', "line 2 has no 'label'"),
        ("a.json", '[{"text": "a", "label": ["b", "c"]}]', "item 1: 'label' is a list"),
    ],
)
def test_a_fault_is_named(file, name, content, message):
    with pytest.raises(DataError, match=message):
        read_labelled(file(name, content))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", '{"src": ["a", "c"], "tgt": ["b", "d"]}', [exchange("a", "b") + exchange("c", "d")]),
        ("a.json", '[{"instruction": "a", "input": "b", "output": "c"}]', [exchange("a\n\nb", "c")]),
        ("a.jsonl", json.dumps({"messages": exchange("a", "b")}), [exchange("a", "b")]),
        ("a.txt", "src\ttgt\na\tb\n", [exchange("a", "b")]),
        ("a.txt", "\ufeffOne, two \r\n\r\n  three\r\n\r\n", ["One, two\n\n  three"]),
        ("a.csv", 'text\n"a, b"\nc; d\n', ["a, b", "c; d"]),
    ],
)
def test_forms_for_a_causal_model(file, name, content, expected):
    assert read_causal(file(name, content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"src": ["a", "c"], "tgt": ["b"]}', "2 'src' and 1 'tgt'"),
        ('{"src": "a", "tgt": "b"}\n{"text": "c"}', "line 2: the file mixes"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no answer"),
    ],
)
def test_a_broken_conversation_is_named(file, content, message):
    with pytest.raises(DataError, match=message):
        read_causal(file("a.jsonl", content))


def test_a_preference_is_a_prompt_and_two_different_answers(file):
    content = "Rejected;system;instruction;input;chosen\nNo;Be kind;Add;1 and 2;3\n"
    prompt = [{"role": "system", "content": "Be kind"}, {"role": "user", "content": "Add\n\n1 and 2"}]
    assert read_preferences(file("a.csv", content)) == [(prompt, "3", "No")]
    with pytest.raises(DataError, match="line 2 has the same answer twice"):
        read_preferences(file("a.csv", content.replace("No", "3")))


def test_the_samples_of_a_task_hold_the_same_rows():
    readers = {read_causal: "instructions.*", read_labelled: "tickets.*", read_preferences: "preferences.*"}
    for read, names in readers.items():
        first, *others = [read(FileArguments(str(path))) for path in (EXAMPLES / "samples").glob(names)]
        assert others and all(other == first for other in others)


def test_show_data_prints_the_rows_without_importing_paddle(file):
    command = [sys.executable, "-X", "importtime", EXAMPLES / "show_data.py", "classify"]
    result = subprocess.run([*command, file("a.csv", CLEAN).train_file], capture_output=True, check=True, timeout=60)
    assert [tuple(json.loads(line)) for line in result.stdout.splitlines()] == ROWS
    assert b"| paddle" not in result.stderr


def test_a_repeated_row_is_never_on_both_sides():
    train, held_out = hold_out(list(range(20)) * 3, 8)
    assert (len(train), len(held_out)) == (48, 4)
    assert not set(train) & set(held_out)
    train, held_out = hold_out_by_class(python_docs.labelled_paragraphs() * 2, 0.2)
    assert not dict(train).keys() & dict(held_out).keys()
    assert {label for _, label in train} == {label for _, label in held_out} == set(python_docs.CLASSES)
