"""Real text that needs no download: Python's own documentation.

Copyright Python Software Foundation, under the PSF License: https://docs.python.org/3/license.html
"""

import inspect
from collections import Counter
from pydoc_data.topics import topics

from toolkit.tasks import Conversation, exchange

CLASSES = ("compound", "debugger", "formatstrings", "specialnames", "string-methods")
PARAGRAPHS_A_CLASS = 60


def reference_text() -> str:
    """The language reference. Topics quote each other, so each paragraph is kept only once."""
    return "\n\n".join(dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n")))


def docstring_answers() -> list[Conversation]:
    """The docstrings of built-in methods, as answers to a model-written question."""
    questions = {
        inspect.getdoc(method): f"What does {owner.__name__}.{name} do in Python?"
        for owner in (bytes, float, int, set, dict, list, str)
        for name, method in inspect.getmembers(owner, inspect.isroutine)
        if not name.startswith("_") and inspect.getdoc(method)
    }
    return [exchange(question, answer) for answer, question in questions.items()]


def labelled_paragraphs() -> list[tuple[str, str]]:
    """Paragraphs of the reference, each with the name of the one topic that holds it."""
    texts = {name: dict.fromkeys(" ".join(part.split()) for part in topics[name].split("\n\n")) for name in CLASSES}
    counts = Counter(text for name in CLASSES for text in texts[name])
    prose = {name: [text for text in texts[name] if counts[text] == 1 and len(text.split()) >= 15] for name in CLASSES}
    return [(text, name) for name in CLASSES for text in prose[name][:PARAGRAPHS_A_CLASS]]
