"""What data parallelism is asked to do."""

from dataclasses import dataclass
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat import layers
from trainer_plugins.compat.collectives import Ranks


@dataclass(frozen=True)
class Parallel:
    level: int
    ranks: Ranks
    axis: str
    model: Layer
    excluded: frozenset[str]  # the parameters that stay whole, by name
    wrapped: bool  # whether the trainer has put its `DataParallel` around the model


def check_level(level: Any) -> int:
    if isinstance(level, bool) or str(level) not in ("0", "1", "2", "3"):
        raise ValueError(
            f"The sharding level must be 0, 1, 2 or 3, not {level!r}. Level 1 shards the optimizer state, 2 the "
            "gradients too, and 3 the parameters too."
        )
    return int(level)


def excluded_parameters(model: Layer, wanted: Any) -> frozenset[str]:
    """`wanted` lists layers: by path, such as "llama.norm", by class or its name, or as objects."""
    entries = wanted if isinstance(wanted, list | tuple | set) else [] if wanted is None else [wanted]
    entries = [part for e in entries for part in (e.replace(",", " ").split() if isinstance(e, str) else [e])]
    named = list(model.named_sublayers(include_self=True))
    names: set[str] = set()
    for entry in entries:
        found = [layer for path, layer in named if entry in (path, layer, type(layer), type(layer).__name__)]
        if not found:
            examples = ", ".join(repr(path) for path, _ in named[-3:])
            raise ValueError(
                f"exclude_layer names {entry!r}, and the model has no such layer. Give a class name, or a path from "
                f"model.named_sublayers(), such as {examples}."
            )
        names.update(param.name for layer in found for param in layer.parameters())
    return frozenset(names)


def refuse_sparse(model: Layer) -> None:
    for param in layers.sparse_parameters(model):
        if not param.stop_gradient:
            raise ValueError(f"{param.name} has sparse gradients, which buckets cannot hold. Pass sparse=False.")
