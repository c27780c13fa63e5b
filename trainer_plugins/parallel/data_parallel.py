"""The ranks and the model of a data-parallel run."""

from dataclasses import dataclass, field

from paddle.nn import Layer

from trainer_plugins.compat.paddle import layers
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.trainers.fleet import Syncing


@dataclass(frozen=True, kw_only=True)
class Parallel:
    ranks: Ranks
    axis: str
    model: Layer
    excluded: frozenset[str]  # the parameters that stay whole, by name
    wrapped: bool  # whether the trainer has put its `DataParallel` around the model
    syncing: Syncing = field(default_factory=Syncing, compare=False)


def excluded_parameters(model: Layer, wanted: object) -> frozenset[str]:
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
    if sparse := layers.sparse_parameters(model):
        raise ValueError(f"{sparse[0].name} has sparse gradients, which buckets cannot hold. Pass sparse=False.")
