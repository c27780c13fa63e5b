"""Puts a model's weights where a plan wants them, and says where they go when training ends."""

from trainer_plugins.compat import devices, tensors
from trainer_plugins.memory import room
from trainer_plugins.memory.link import Link
from trainer_plugins.passes import hosting
from trainer_plugins.passes.fetcher import Alone, Peers
from trainer_plugins.passes.residency import Residency
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.weights.fetched_weights import FetchedBlock
from trainer_plugins.weights.hosted import Hosted


def arrange(blueprint: Blueprint, link: Link) -> Residency | None:
    """Shards are taken later, from wherever their weights then are."""
    model, lanes = blueprint.model, (*blueprint.plan.lanes, *blueprint.plan.frozen)
    if model is None:
        return None
    streamed = [param for lane in lanes if lane.traits.streamed for param in blueprint.params_of(lane)]
    sharded = [param for lane in lanes if lane.traits.level == 3 for param in blueprint.params_of(lane)]
    if streamed:
        hosting.to_host(model, streamed, link)
    hosting.to_device(model, {id(param) for param in (*streamed, *sharded)}, with_buffers=not streamed)
    return hosting.residency_of(model) or (Residency() if sharded else None)


def shard(blueprint: Blueprint, residency: Residency, blocks: list[FetchedBlock], peers: Peers) -> None:
    try:
        for block in blocks:
            block.store()
            residency.add(block, hears_gradients=True)
    finally:
        residency.fetcher.peers = peers
        residency.include(blueprint.model)


def unshard(blueprint: Blueprint, residency: Residency, blocks: list[FetchedBlock], link: Link) -> None:
    """Every rank gets the whole weights: on its device if they were there and fit, and otherwise on its host."""
    residency.settle()
    blocks = [block for block in blocks if block in residency.everything]
    shares = sum(block.size for block in blocks) // (blueprint.parallel.ranks.count if blueprint.parallel else 1)
    needed = sum(block.size for block in blocks) - shares + 2 * max((block.size for block in blocks), default=0)
    to_host = link.remote and (
        blueprint.placement.offloads_parameters or needed > devices.capacity() - devices.live_bytes()
    )
    for block in blocks:
        block.leave()
        residency.remove(block)
        for param in block.params:
            if not to_host or param.ndim < 2:
                if room.make(tensors.size(param)):
                    tensors.replace_memory(param, tensors.flat(param).clone())
                    continue
                to_host = True  # the room is there, but in pieces
            residency.add(Hosted(param, link))
    residency.fetcher.peers = Alone()
    if not residency.everything:
        residency.release()
    elif hosting.residency_of(blueprint.model):
        hosting.to_host(blueprint.model, (), link)
