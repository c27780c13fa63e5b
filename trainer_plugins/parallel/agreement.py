"""Making sure that the ranks start alike, with an error on all of them if they cannot."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from paddle.nn import Layer

from trainer_plugins.compat import interception, meshes, tensors
from trainer_plugins.compat.collectives import Ranks

T = TypeVar("T")


def on_every_rank(ranks: Ranks, check: Callable[[], T]) -> T:
    """Runs `check`. If it fails on any rank, it fails on all, so that none is left waiting."""
    try:
        result = check()
    except Exception as error:
        ranks.objects(str(error))
        raise
    for rank, message in enumerate(ranks.objects(None)):
        if message is not None:
            raise ValueError(f"On rank {rank}: {message}")
    return result


def check_alike(ranks: Ranks, what: str, facts: Iterable[object]) -> None:
    first, *others = ranks.objects([str(fact) for fact in facts])
    for rank, other in enumerate(others, 1):
        if other != first:
            pairs = zip([*first, "nothing more"], [*other, "nothing more"], strict=False)
            ours, theirs = next((a, b) for a, b in pairs if a != b)
            raise ValueError(
                f"The ranks' {what} differ: rank 0 has {ours}, and rank {rank} has {theirs}. "
                "Start every rank with the same script and flags."
            )


def check_same_model(ranks: Ranks, model: Layer) -> None:
    facts = [
        f"{name} of {tensors.dtype_name(value.dtype)}{list(value.shape)}{', frozen' * value.stop_gradient}"
        for name, value in model.state_dict().items()
    ]
    check_alike(ranks, "models", facts)


def take_first_weights(ranks: Ranks, axis: str, model: Layer) -> None:
    for value in {id(value): value for value in model.state_dict().values()}.values():
        with interception.held([value]):
            if tensors.has_memory(value) and tensors.count(value) and meshes.placement_on(value, axis) == "replicate":
                tensors.make_contiguous([value])
                ranks.broadcast(tensors.flat(value))
