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


def host_groups(outline: Outline, groups: Groups, limit: int, alone: Collection[int]) -> list[list[Tensor]]:
    """The tensors from the host that should share a buffer. Those whose `id` is `alone`, and tied ones, share none."""
    found: dict[object, list[Tensor]] = defaultdict(list)
    for tensor, owner in _owners(outline, groups, limit, alone):
        if copy := groups.host_copy(tensor):
            kind = tensor.dtype, tensor.stop_gradient, layers.is_parameter(tensor), copy.housing
            found[id(tensor) if owner is None else (owner, kind)].append(tensor)
    return list(found.values())


def plan_layers(
    outline: Outline, groups: Groups, limit: int, looked_up: dict[Layer, Tensor], *, everywhere: bool
) -> dict[Layer, LayerPlan]:
    """The layers that get hooks. With `everywhere`, no block stands in for its sublayers."""
    owned: dict[Layer, list[Tensor]] = defaultdict(list)
    for tensor, owner in _owners(outline, groups, limit, set(map(id, looked_up.values()))):
        # A tensor that comes alone does so with each layer that uses it, and not with the block around that.
        for layer in outline.users(tensor) if owner is None else [outline.layers[owner]]:
            owned[layer] += [tensor] * (tensor is not looked_up.get(layer))
    plans: dict[Layer, LayerPlan] = {}
    covered: set[Layer] = set()
    for layer in outline.layers:
        if layer in covered:
            continue
        below = _stock_block(layer, owned, looked_up) if layer in owned and not everywhere else []
        covered.update(one for one in below if not outline.is_shared(one))
        inner = below or [layer]
        used = [tensor for one in inner for tensor in outline.used_by[one] if tensor is not looked_up.get(one)]
        is_stock = all(map(stock_layers.is_stock, inner))
        exposed = [] if is_stock else [id(tensor) for tensor in layers.loose(layer) if id(tensor) in groups.by_tensor]
        needed = groups.of([*owned.get(layer, ()), *used])
        plans[layer] = LayerPlan(layer, outline.place(layer), needed, inner, is_stock, exposed)
    return plans


def _stock_block(layer: Layer, owned: Collection[Layer], looked_up: Collection[Layer]) -> list[Layer]:
    """The layer and those below it, down to other owners of groups, if it can stand in for them all."""
    found, waiting = [], [layer]
    while waiting:
        found.append(one := waiting.pop())
        children = () if layers.is_compiled(one) else one.children()
        waiting += [child for child in children if child not in owned and child not in looked_up]
    return found if layers.has_forward(layer) and all(map(stock_layers.is_stock, found)) else []


def _owners(outline: Outline, groups: Groups, limit: int, alone: Collection[int]) -> list[tuple[Tensor, int | None]]:
    kept = [tensor for tensor in outline.tensors if id(tensor) in groups.by_tensor]
    scopes = [() if id(tensor) in alone else outline.scopes(tensor) for tensor in kept]
    return list(zip(kept, grouping.owners(list(map(tensors.size, kept)), scopes, limit), strict=True))
