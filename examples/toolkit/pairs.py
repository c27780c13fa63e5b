"""Lays a prompt and its two answers out in one row, which is how PaddleNLP's `DPOTrainer` takes them."""

import numpy as np

from toolkit.sequences import IGNORED, Example

Pair = tuple[Example, Example]  # one prompt with the chosen answer, and with the rejected one


def join(pairs: list[Pair]) -> dict[str, np.ndarray]:
    """The prompt is there once. Each answer sees it and not the other answer, and counts its positions from it.

    For the prompt `p q`, the chosen answer `a b c` and the rejected one `x y`:

        input_ids        p q a b q x
        position_ids     0 1 2 3 1 2
        chosen_labels    0 a b c 0 0
        rejected_labels  0 0 0 0 x y      and response_indexs is [row, 1, 4, 6]
    """
    spans = []
    for row, (chosen, rejected) in enumerate(pairs):
        start, middle = chosen["labels"].count(IGNORED), len(chosen["labels"])
        spans.append((row, start, middle, middle + len(rejected["labels"]) - start))
    length = max(end for *_, end in spans)
    ids, positions, chosen_labels, rejected_labels = np.zeros((4, len(pairs), length), "int64")
    mask = np.tile(np.tri(length, dtype=bool), (len(pairs), 1, 1, 1))
    for (row, start, middle, end), (chosen, rejected) in zip(spans, pairs, strict=True):
        ids[row, :end] = chosen["input_ids"] + rejected["input_ids"][start:]
        positions[row, :end] = [*range(middle), *range(start, len(rejected["labels"]))]
        chosen_labels[row, start:middle] = chosen["labels"][start:]
        rejected_labels[row, middle:end] = rejected["labels"][start:]
        mask[row, 0, middle:, start:middle] = False
    return {
        "input_ids": ids,
        "position_ids": positions,
        "attention_mask": mask,
        "chosen_labels": chosen_labels,
        "rejected_labels": rejected_labels,
        "response_indexs": np.array(spans, "int64"),
    }
