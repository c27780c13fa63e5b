"""What `plan` knows of a model: the shapes of its parameters, and the sizes that its activations follow from."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from trainer_plugins.foundation import dtypes
from trainer_plugins.planning.activation_sizes import Architecture
from trainer_plugins.planning.specs import MASTER, ParamSpec, SlotSpec


class Weight(NamedTuple):
    shape: tuple[int, ...]
    use: float = 0  # the share of the tokens that are multiplied by it
    takes_adapter: bool = False
    path: tuple[Hashable, ...] = ()  # names its repeated block, and then the sublayer of that block which has it
    may_round: bool = False  # whether --offload_frozen_bits applies to it, if it is frozen
    is_of_experts: bool = False  # of one, or with three axes a stack of all
    dtype: str | None = None  # where it is not the model's

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stack(self) -> bool:
        return self.is_of_experts and len(self.shape) > 2

    def by_expert(self) -> list["Weight"]:
        """A stack comes to the device an expert at a time, as the items of a list do."""
        if not self.is_stack:
            return [self]
        return [self._replace(shape=self.shape[1:], path=((self.path[:1], index),)) for index in range(self.shape[0])]


class Files(NamedTuple):
    """Those of the weights. Where none can be seen, they are taken to be Hugging Face's."""

    stay: bool = True  # whether `on_host` leaves the matrices in them
    dtype: str | None = None  # where it is known
    are_transposed: bool = True  # whether the matrices of products are, as torch has them

    def serve(self, weight: Weight, dtype: str) -> bool:
        """Whether a pass can read it where it lies, so that it needs no copy in --offload_dir."""
        is_turned = self.are_transposed and bool(weight.use)
        return self.stay and self.dtype in (None, dtype) and not is_turned


def linear(inputs: int, outputs: int, *, bias: bool = False, use: float = 1) -> list[Weight]:
    return [Weight((inputs, outputs), use, takes_adapter=True, may_round=True), *[Weight((outputs,))] * bias]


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
    quantised: list[Weight] = field(default_factory=list)  # what it keeps in place of `weights`, if it is
    files: Files = Files()  # noqa: RUF009

    @property
    def sizes(self) -> list[int]:
        return [weight.size for weight in self.weights]

    @cached_property
    def parameters(self) -> int:
        return sum(self.sizes)

    @cached_property
    def token_flops(self) -> float:
        """Of a forward pass's products with weights."""
        return 2 * sum(weight.size * weight.use for weight in self.weights)

    @cached_property
    def tensors(self) -> list[Weight]:
        """As they are kept and come to the device."""
        return [piece for weight in self.quantised or self.weights for piece in weight.by_expert()]

    @property
    def may_round(self) -> bool:
        return any(weight.may_round for weight in self.tensors)

    @cached_property
    def matrices(self) -> list[int]:
        """The elements of each matrix in the repeated blocks. An expert's is one, also in a stack."""
        inner = [weight for weight in self.weights if weight.takes_adapter or weight.may_round]
        return [piece.size for weight in inner for piece in weight.by_expert()]

    @cached_property
    def layer_elements(self) -> int:
        """Of the matrices that a layer can have on the device at once. Its experts take turns."""
        experts: Counter[Hashable] = Counter()
        for piece in (piece for weight in self.weights if weight.is_of_experts for piece in weight.by_expert()):
            experts[piece.path[:1]] += piece.size * (len(piece.shape) > 1)
        layers = self.architecture.layers if self.architecture else 1
        return max(0, sum(self.matrices) - experts.total()) // layers + max(experts.values(), default=0)

    def specs(self, dtype: str, lora_rank: int | None = None) -> list[ParamSpec]:
        """For AdamW, which in half precision is level O2, with master weights. LoRA adapts every linear layer."""
        names = ["moment1", "moment2", *[MASTER] * (dtype in dtypes.HALF)]
        slots = tuple(SlotSpec(name, "float32", 1) for name in names)
        layers: dict[Hashable, int] = {}  # numbered as they are met

        def trained(name: str, weight: Weight) -> ParamSpec:
            paths = [weight.path[: depth + 1] for depth in range(len(weight.path))]
            *scopes, layer = (layers.setdefault(key, len(layers)) for key in (*paths, name))
            return ParamSpec(name, weight.shape, weight.dtype or dtype, dtype, slots, layer=layer, scopes=tuple(scopes))

        found = [trained(str(number), weight) for number, weight in enumerate(self.tensors)]
        found[0] = replace(found[0], tied=self.tied and not self.quantised)
        if not lora_rank:
            return found
        pairs = zip(found, self.tensors, strict=True)
        found = [replace(spec, gradient=None, slots=(), may_round=weight.may_round) for spec, weight in pairs]
        for number, weight in enumerate(self.weights):
            shapes = {"A": (math.prod(weight.shape[:-1]), lora_rank), "B": (lora_rank, *weight.shape[-1:])}
            if weight.takes_adapter:
                found += [trained(f"{number}{name}", weight._replace(shape=shape)) for name, shape in shapes.items()]
        return found
