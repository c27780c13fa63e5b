"""Which layers get our hooks, and which groups each of them needs.

A repeated block of the model brings all its tensors up at once: see `planning/groups.py`. If the whole block is
Paddle's or a trainer's code, it is the only layer in it that has hooks. The user's code may pass a sublayer's result on
unseen, or call sublayers without their block, so there every layer that uses a group has hooks.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from paddle.nn import Layer

from trainer_plugins.compat.paddle import layers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.registry import Groups
from trainer_plugins.planning import groups as grouping
from trainer_plugins.runtime import stock_layers
from trainer_plugins.runtime.outline import Outline
from trainer_plugins.runtime.waves import Place


@dataclass(frozen=True, eq=False)
class LayerPlan:
    layer: Layer
    place: Place
    groups: list[Group]
    inner: list[Layer]  # it and the layers below it that have no hooks
    is_stock: bool  # whether all of those are Paddle's or a trainer's code
    exposed: list[int]  # the tensors that the user's code can reach without reading an attribute, by `id`
    experts: list[Group]  # those of `groups` that its nodes fetch: see Note [Experts in the backward pass]


def listed_experts(outline: Outline, groups: Groups, limit: int) -> dict[int, bool]:
    """By `id`, the tensors from the host that are in a list of experts, and whether that is a long one."""
    found: dict[int, bool] = {}
    for params in outline.expert_lists():
        hosted = list(filter(groups.host_copy, params))
        found |= dict.fromkeys(map(id, hosted), grouping.is_long_list(sum(map(tensors.size, hosted)), limit))
    return found


def host_groups(outline: Outline, groups: Groups, limit: int, alone: Collection[int]) -> list[list[Tensor]]:
    """The tensors from the host that should share a buffer. Those whose `id` is `alone`, and tied ones, share none."""
    found: dict[object, list[Tensor]] = defaultdict(list)
    for tensor, owner in _owners(outline, groups, limit, alone):
        if copy := groups.host_copy(tensor):
            kind = tensor.dtype, tensor.stop_gradient, layers.is_parameter(tensor), copy.housing
            found[id(tensor) if owner is None else (owner, kind)].append(tensor)
    return list(found.values())


def plan_layers(
    outline: Outline, groups: Groups, limit: int, in_parts: dict[Layer, list[Tensor]], *, everywhere: bool
) -> dict[Layer, LayerPlan]:
    """The layers that get hooks. With `everywhere`, no block stands in for its sublayers.

    A layer does not fetch the tensors that it takes `in_parts`: an embedding's table, or a stack of experts.
    """
    parted = {(layer, id(tensor)) for layer, own in in_parts.items() for tensor in own}
    listed = listed_experts(outline, groups, limit)
    for group in groups:
        group.is_routed = all(id(tensor) in listed for tensor in group.tensors)
    owned: dict[Layer, list[Tensor]] = defaultdict(list)
    for tensor, owner in _owners(outline, groups, limit, {identity for _, identity in parted}):
        # A tensor that comes alone does so with each layer that uses it, and not with the block around that.
        for layer in outline.users(tensor) if owner is None else [outline.layers[owner]]:
            owned[layer] += [tensor] * ((layer, id(tensor)) not in parted)
    plans: dict[Layer, LayerPlan] = {}
    covered: set[Layer] = set()
    for layer in outline.layers:
        if layer in covered:
            continue
        below = _stock_block(layer, owned, in_parts) if layer in owned and not everywhere else []
        covered.update(one for one in below if not outline.is_shared(one))
        inner = below or [layer]
        used = [tensor for one in inner for tensor in outline.used_by[one] if (one, id(tensor)) not in parted]
        is_stock = all(map(stock_layers.is_stock, inner))
        exposed = [] if is_stock else [id(tensor) for tensor in layers.loose(layer) if id(tensor) in groups.by_tensor]
        needed = groups.of([*owned.get(layer, ()), *used])
        experts = [group for group in needed if len(group.tensors) == 1 and listed.get(id(group.tensors[0]))]
        plans[layer] = LayerPlan(layer, outline.place(layer), needed, inner, is_stock, exposed, experts)
    return plans


def _stock_block(layer: Layer, owned: Collection[Layer], in_parts: Collection[Layer]) -> list[Layer]:
    """The layer and those below it, down to other owners of groups, if it can stand in for them all."""
    found, waiting = [], [layer]
    while waiting:
        found.append(one := waiting.pop())
        children = () if layers.is_compiled(one) else one.children()
        waiting += [child for child in children if child not in owned and child not in in_parts]
    return found if layers.has_forward(layer) and all(map(stock_layers.is_stock, found)) else []


def _owners(outline: Outline, groups: Groups, limit: int, alone: Collection[int]) -> list[tuple[Tensor, int | None]]:
    kept = [tensor for tensor in outline.tensors if id(tensor) in groups.by_tensor]
    scopes = [() if id(tensor) in alone else outline.scopes(tensor) for tensor in kept]
    return list(zip(kept, grouping.owners(list(map(tensors.size, kept)), scopes, limit), strict=True))
