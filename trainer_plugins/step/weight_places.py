"""Puts a model's weights where a plan wants them, and says where they go when training ends."""

from functools import partial

from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.groups import housing
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.host_copy import Housing
from trainer_plugins.groups.shard_source import ShardSource
from trainer_plugins.memory import room
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.planner import Traits
from trainer_plugins.runtime.fetcher import Alone, Peers
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.streaming import placing
from trainer_plugins.streaming.residency import Residency
from trainer_plugins.weights.paged_weights import PagedWeights
from trainer_plugins.weights.sharded_weights import ShardedWeights


def arrange(blueprint: Blueprint, link: Link) -> Residency | None:
    """Shards are taken later, from wherever their weights then are."""
    model, lanes = blueprint.model, (*blueprint.plan.lanes, *blueprint.plan.frozen)
    if model is None:
        return None
    streamed = [param for lane in lanes if lane.traits.visits for param in blueprint.params_of(lane)]
    sharded = [param for lane in lanes if lane.traits.level == 3 for param in blueprint.params_of(lane)]
    paged = [param for lane in lanes if lane.traits.is_paged for param in blueprint.params_of(lane)]
    if residency := placing.residency_of(model):
        residency.unpage(partial(placing.add_to_host, residency, link=link) if streamed or paged or sharded else None)
        residency.keep_nothing()
    if streamed or paged:
        placing.to_host(model, streamed, link)
    staying = {id(param) for param in (*streamed, *sharded, *paged)}
    placing.to_device(model, staying, with_buffers=not (streamed or paged))
    residency = placing.residency_of(model)
    for lane in lanes:
        if lane.traits.visits and lane.traits.level < 3:
            placing.house(model, blueprint.params_of(lane), _housing(lane.traits, blueprint))
    if residency and not (sharded or paged):
        placing.regroup(model, blueprint.placement.group_bytes)
    if residency is None and (sharded or paged):
        residency = Residency()
    if residency and blueprint.cache:
        residency.keep_with(blueprint.cache.spares)
    return residency


def _housing(traits: Traits, blueprint: Blueprint) -> Housing:
    directory, pager = blueprint.placement.directory, blueprint.cache.pager if blueprint.cache else None
    if traits.gradient:
        return Housing(directory, is_updated=True)
    return housing.for_frozen(directory, traits.frozen_bits, on_device=not traits.streamed, pager=pager)


def page(blueprint: Blueprint, residency: Residency, lanes: list[PagedWeights]) -> None:
    try:
        for weights in lanes:
            for source in weights.sources():
                weights.groups.append(group := residency.add(source))
                group.bring()
                residency.fetcher.evict_unused([group])
    finally:
        residency.include(blueprint.model)
    placing.regroup(blueprint.model, blueprint.placement.group_bytes)


def shard(blueprint: Blueprint, residency: Residency, lanes: list[ShardedWeights], peers: Peers) -> None:
    try:
        for weights in lanes:
            for source in weights.sources:
                source.store_together()
                weights.groups.append(residency.add(source))
    finally:
        residency.fetcher.peers = peers
        residency.include(blueprint.model)
    placing.regroup(blueprint.model, blueprint.placement.group_bytes)


def unshard(blueprint: Blueprint, residency: Residency, lanes: list[ShardedWeights], link: Link) -> None:
    """Every rank gets the whole weights: on its device if they were there and fit, and otherwise on its host."""
    residency.settle()
    sharded: list[tuple[ShardSource, Group]] = [
        pair for weights in lanes for pair in zip(weights.sources, weights.groups, strict=False)
    ]
    sizes = [source.size for source, _ in sharded]
    shares = sum(sizes) // (blueprint.parallel.ranks.count if blueprint.parallel else 1)
    needed = sum(sizes) - shares + 2 * max(sizes, default=0)
    to_host = link.remote and (
        blueprint.placement.fetches_weights or needed > devices.capacity() - devices.live_bytes()
    )
    for source, group in sharded:
        is_held = group.is_in_other_hands()
        source.unshard(keeps_memory=is_held)
        residency.remove(group)
        for param in () if is_held else source.tensors:
            if not to_host or param.ndim < 2:
                if room.make(tensors.size(param)):
                    tensors.replace_memory(param, tensors.flat(param).clone())
                    continue
                to_host = True  # the room is there, but in pieces
            placing.add_to_host(residency, param, link)
    residency.fetcher.peers = Alone()
    if not residency.groups:
        residency.release()
    elif placing.residency_of(blueprint.model):
        placing.to_host(blueprint.model, (), link).regroup(blueprint.placement.group_bytes)
