"""The parameter shapes of a Llama-like model of a given size."""

import math

Shape = tuple[int, ...]


def count(shapes: list[Shape]) -> int:
    return sum(math.prod(shape) for shape in shapes)


def transformer_shapes(parameters: int) -> list[Shape]:
    """About four fifths of the parameters go to the layers, and the rest to one embedding.

    50M gives 13 layers of width 512, and 500M gives 28 of width 1088.
    """
    hidden = 64 * max(1, round(8 * (parameters / 50e6) ** (1 / 3)))
    wide = 64 * round(hidden * 8 / 3 / 64)
    layer: list[Shape] = [*[(hidden, hidden)] * 4, (hidden, wide), (hidden, wide), (wide, hidden), (hidden,), (hidden,)]
    body = [*layer * round(0.8 * parameters / count(layer)), (hidden,)]
    vocabulary = max(1, (parameters - count(body)) // hidden)
    return [(vocabulary, hidden), *body]
