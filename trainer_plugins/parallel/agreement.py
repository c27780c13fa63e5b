"""Making sure that the ranks start alike, with an error on all of them if they cannot."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import paddle
from paddle.nn import Layer

from trainer_plugins.compat.paddle import layers, meshes, tensors
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import interception

T = TypeVar("T")

_PACK_BYTES = 2**16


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
    for pack in _packs({id(value): value for value in model.state_dict().values()}.values()):
        with interception.held(pack):
            present = [value for value in pack if tensors.has_memory(value) and tensors.count(value)]
            if shared := [value for value in present if meshes.placement_on(value, axis) == "replicate"]:
                tensors.make_contiguous(shared)
                _broadcast_as_one(ranks, list(map(tensors.flat, shared)))


def _packs(values: Iterable[Tensor]) -> list[list[Tensor]]:
    """Small tensors of one type go together: in Paddle, a collective takes the longer the more tensors there are."""
    packs: list[list[Tensor]] = []
    room = 0
    for value in values:
        size = layers.declared_size(value.shape, value.dtype)
        if not packs or size > room or value.dtype != packs[-1][0].dtype:
            packs.append([])
            room = _PACK_BYTES
        packs[-1].append(value)
        room -= size
    return packs


def _broadcast_as_one(ranks: Ranks, parts: list[Tensor]) -> None:
    if len(parts) == 1:
        return ranks.broadcast(parts[0])
    ranks.broadcast(joined := paddle.concat(parts))
    start = 0
    for part in parts:
        tensors.copy(part, tensors.view(joined, start, tensors.count(part)), _PACK_BYTES)
        start += tensors.count(part)
