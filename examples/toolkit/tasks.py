"""What a file's records mean to each task. It imports only the standard library."""

import re
import sys
import unicodedata
from collections import Counter, defaultdict
from typing import NamedTuple

from toolkit.files import DataError, FileArguments, Record, read_records

Conversation = list[dict[str, str]]  # messages, each with a role and a content

CAUSAL_LAYOUTS = [
    ("src", "tgt"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
    ("messages",),
    ("text",),
]
LABELLED_LAYOUTS = [(text, label) for text in ("text", "sentence") for label in ("label", "category", "class")]
LABELLED_LAYOUTS.append(("src", "tgt"))
PREFERENCE_LAYOUTS = [(prompt, "chosen", "rejected") for prompt in ("prompt", "instruction", "question", "input")]


class Preference(NamedTuple):
    prompt: Conversation
    chosen: str
    rejected: str


def exchange(prompt: str, answer: str) -> Conversation:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def read_causal(file: FileArguments) -> list[str] | list[Conversation]:
    """Documents to continue, or conversations whose answers are to be learnt."""
    records = read_records(file, CAUSAL_LAYOUTS)
    items = [_causal_item(record) for record in records]
    for record, item in zip(records, items, strict=True):
        if type(item) is not type(items[0]):
            raise DataError(f"{record.place}: the file mixes plain text with prompts and answers. Keep one kind.")
    return items


def _causal_item(record: Record) -> str | Conversation:
    if record.layout == ("messages",):
        return _messages(record)
    if len(record.layout) == 1:
        return record.text(record.layout[0])
    source, target = record.layout
    prompts, answers = _turns(record, source), _turns(record, target)
    if len(prompts) != len(answers):
        raise DataError(f"{record.place} has {len(prompts)} {source!r} and {len(answers)} {target!r}. Pair them up.")
    prompts[0] = _with_context(record, prompts[0])
    return _system(record) + [message for pair in zip(prompts, answers, strict=True) for message in exchange(*pair)]


def _with_context(record: Record, prompt: str) -> str:
    if record.layout[0] != "instruction":
        return prompt
    return "\n\n".join([prompt, *_optional(record, "input"), *_optional(record, "context")])


def _system(record: Record) -> Conversation:
    return [{"role": "system", "content": text} for text in _optional(record, "system")]


def _optional(record: Record, name: str) -> list[str]:
    return [record.text(name)] if str(record.fields.get(name) or "").strip() else []


def _turns(record: Record, name: str) -> list[str]:
    """PaddleNLP writes a dialogue as a list in `src` and another in `tgt`."""
    value = record.fields.get(name)
    return [record.as_text(turn, name) for turn in (value if isinstance(value, list) else [value]) or [None]]


def _messages(record: Record) -> Conversation:
    messages = record.fields.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise DataError(f"{record.place}: 'messages' must be a JSON list of objects with a role and a content.")
    conversation = []
    for message in messages:
        role = record.as_text(message.get("role"), "role").strip().lower()
        if role not in ("system", "user", "assistant"):
            raise DataError(f"{record.place} has the role {role!r}. Use system, user or assistant.")
        conversation.append({"role": role, "content": record.as_text(message.get("content"), "content")})
    if not any(message["role"] == "assistant" for message in conversation[1:]):
        raise DataError(f"{record.place} has no answer from the assistant. Add one or remove the row.")
    return conversation


def read_preferences(file: FileArguments) -> list[Preference]:
    """Prompts, each with a better answer and a worse one."""
    found = []
    for record in read_records(file, PREFERENCE_LAYOUTS):
        prompt, chosen, rejected = map(record.text, record.layout)
        if chosen == rejected:
            raise DataError(f"{record.place} has the same answer twice. Change one or remove the row.")
        asking = {"role": "user", "content": _with_context(record, prompt)}
        found.append(Preference([*_system(record), asking], chosen, rejected))
    return found


def read_labelled(file: FileArguments) -> list[tuple[str, str]]:
    """Texts with their classes. Spellings of one class, such as `Spam`, `spam.` and `spam`, become the commonest."""
    records = read_records(file, LABELLED_LAYOUTS)
    rows = [(record.text(record.layout[0]), record.text(record.layout[1]).strip()) for record in records]
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for _, label in rows:
        spellings[_class_of(label)][label] += 1
    if len(spellings) < 2:
        raise DataError(f"{file.train_file}: every row has the label {rows[0][1]!r}. It takes two classes or more.")
    names = {}
    for key, counts in spellings.items():
        names[key] = max(counts, key=lambda label: (counts[label], label == key))
        if len(counts) > 1:
            print(f"The labels {sorted(counts)} are read as one class, {names[key]!r}.", file=sys.stderr)
    return [(text, names[_class_of(label)]) for text, label in rows]


def _class_of(label: str) -> str:
    key = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", key)  # spreadsheets and pandas turn 1 into 1.0
