"""What `plan` knows of a model: the shapes of its parameters, and the sizes that its activations follow from."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trainer_plugins.foundation import dtypes
from trainer_plugins.planning.activation_sizes import Architecture
from trainer_plugins.planning.specs import MASTER, ParamSpec, SlotSpec


class Weight(NamedTuple):
    shape: tuple[int, ...]
    use: float = 0  # the share of the tokens that are multiplied by it
    takes_adapter: bool = False
    path: tuple[Hashable, ...] = ()  # names its repeated block, and then the sublayer of that block which has it

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def linear(inputs: int, outputs: int, *, bias: bool = False, use: float = 1) -> list[Weight]:
    return [Weight((inputs, outputs), use, takes_adapter=True), *[Weight((outputs,))] * bias]


def block(name: Hashable, *sublayers: list[Weight]) -> list[Weight]:
    """The weights of one repeated block, which come to the device together. Those of an inner block keep its name."""
    return [
        weight._replace(path=((name, weight.path[0]),) if weight.path else (name, number))
        for number, weights in enumerate(sublayers)
        for weight in weights
    ]


def vectors(*sizes: int) -> list[Weight]:
    return [Weight((size,)) for size in sizes]


@dataclass(frozen=True)
class Shape:
    family: str
    weights: list[Weight]  # in the order of the forward pass; a tied one counts once
    architecture: Architecture | None = None
    tied: bool = False  # whether the first, an embedding, is also the output layer
    buffer_bytes: int = 0  # of tensors that are no parameters
    uncounted: list[str] = field(default_factory=list)

    @property
    def sizes(self) -> list[int]:
        return [weight.size for weight in self.weights]

    @property
    def parameters(self) -> int:
        return sum(self.sizes)

    @property
    def token_flops(self) -> float:
        """Of a forward pass's products with weights."""
        return 2 * sum(weight.size * weight.use for weight in self.weights)

    def specs(self, dtype: str, lora_rank: int | None = None) -> list[ParamSpec]:
        """For AdamW, which in half precision is level O2, with master weights. LoRA adapts every linear layer."""
        names = ["moment1", "moment2", *[MASTER] * (dtype in dtypes.HALF)]
        slots = tuple(SlotSpec(name, "float32", 1) for name in names)
        found = []
        layers: dict[Hashable, int] = {}  # numbered as they are met
        for number, weight in enumerate(self.weights):
            paths = [weight.path[: depth + 1] for depth in range(len(weight.path))]
            *scopes, layer = (layers.setdefault(name, len(layers)) for name in (*paths, number))
            spec = ParamSpec(str(number), weight.shape, dtype, dtype, slots, layer=layer, scopes=tuple(scopes))
            spec = replace(spec, tied=True) if self.tied and not number else spec
            found.append(replace(spec, gradient=None, slots=()) if lora_rank else spec)
            if lora_rank and weight.takes_adapter:
                shapes = {"A": (math.prod(weight.shape[:-1]), lora_rank), "B": (lora_rank, weight.shape[-1])}
                found += [replace(spec, name=f"{number}{name}", shape=shape) for name, shape in shapes.items()]
        return found
