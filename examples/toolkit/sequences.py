"""Turns text and conversations into the token sequences that a causal model trains on."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from toolkit.files import DataError
from toolkit.tasks import Conversation

Example = dict[str, list[int]]

IGNORED = -100  # a label that the loss leaves out
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\n' }}{% endfor %}"
)


def shifted(tokens: Sequence[int], prompt_length: int = 0) -> Example:
    """PaddleNLP's models leave it to the caller to shift the labels."""
    labels = [IGNORED] * prompt_length + list(tokens[prompt_length:])
    return {"input_ids": list(tokens[:-1]), "labels": labels[1:]}


def cut(tokens: Sequence[int], length: int) -> list[Example]:
    return [shifted(tokens[start : start + length + 1]) for start in range(0, len(tokens) - length, length)]


def pad(examples: list[Example]) -> dict[str, np.ndarray]:
    """Pads on the right, where a causal model never looks, so that the batch needs no mask."""
    length = max(len(example["input_ids"]) for example in examples)
    return {
        key: np.array([example[key] + [filler] * (length - len(example[key])) for example in examples], "int64")
        for key, filler in (("input_ids", 0), ("labels", IGNORED))
    }


class Encoder:
    """A model's tokenizer and chat template. For a model that has no template, a line break ends the prompt."""

    def __init__(self, folder: Path, length: int) -> None:
        self.length = length
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        tokens = {name: config.get(name) or "" for name in ("bos_token", "eos_token")}
        self.special = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}
        file = folder / "chat_template.jinja"
        source = file.read_text(encoding="utf-8") if file.exists() else config.get("chat_template") or _PLAIN_TEMPLATE
        self.template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)

    def documents(self, texts: list[str]) -> list[Example]:
        return cut(self._ids(self.special["eos_token"].join(texts)), self.length)

    def answers(self, conversation: Conversation) -> list[Example]:
        """A sequence for each answer, with the loss on that answer alone. What exceeds the length is cut off."""
        examples = []
        for index, message in enumerate(conversation):
            if index and message["role"] == "assistant":
                prompt = self.template.render(messages=conversation[:index], add_generation_prompt=True, **self.special)
                whole = self.template.render(messages=conversation[: index + 1], **self.special)
                if not whole.startswith(prompt):
                    raise DataError("This model's chat template rewrites the prompt. Train it on plain text.")
                prompt_ids = self._ids(prompt)
                if len(prompt_ids) <= self.length:
                    tokens = prompt_ids + self._ids(whole[len(prompt) :])
                    examples.append(shifted(tokens[: self.length + 1], len(prompt_ids)))
        return examples

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids
