"""A layer that computes what another does, from stand-ins for its weights.

A sublayer that runs in pieces has a backward pass for each piece. Paddle would hand each piece's gradient to the
parameter and its hooks, in half precision, and our own hooks would fetch and evict the weights each time. A shadow has
none of those. It shares the layer's memory, so it is for the moment: a streamed weight stays while a shadow has it.
"""

from collections.abc import Callable, Sequence
from functools import partial

from paddle.nn import Layer

from trainer_plugins.compat.paddle import layers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import interception, layer_hooks
from trainer_plugins.hooks.interception import Effect


def shadow_of(layer: Layer, trained: Sequence[Tensor]) -> tuple[Layer, list[Tensor]]:
    """Returns it with its stand-ins for `trained`, which alone get a gradient."""
    stand_in = partial(_stand_in, {})
    shadow, leaves = _copy(stand_in, layer), list(map(stand_in, trained))
    for leaf in leaves:
        leaf.stop_gradient = False
    return shadow, leaves


def _copy(stand_in: Callable[[Tensor], Tensor], layer: Layer) -> Layer:
    return layers.rebuilt(type(layer), layer_hooks.plain_attributes(vars(layer)), stand_in, partial(_copy, stand_in))


def _stand_in(made: dict[int, Tensor], tensor: Tensor) -> Tensor:
    if id(tensor) not in made:
        keeper, alias = interception.keeper_of(tensor), partial(tensors.alias, tensor)
        twin = made[id(tensor)] = tensors.opened(keeper.around(tensor, Effect.READS, alias) if keeper else alias())
        twin.stop_gradient, twin.is_distributed = True, getattr(tensor, "is_distributed", False)
    return made[id(tensor)]
