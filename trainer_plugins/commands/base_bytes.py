"""What a model's weights take beside a plan: while they load, and where their files do or do not serve the passes."""

from typing import NamedTuple

from trainer_plugins.commands.shapes import Shape
from trainer_plugins.foundation import dtypes
from trainer_plugins.planning.planner import Plan, Tier


class Base(NamedTuple):
    """Bytes of the model as it is loaded, with no adapters."""

    whole: int
    largest: int  # of one tensor. A stack of experts is loaded whole
    served: int  # of the matrices that a pass can read where they lie in the user's files


def base_of(shape: Shape, dtype: str) -> Base:
    kept = shape.quantised or shape.weights
    sizes = [weight.size * dtypes.itemsize(weight.dtype or dtype) for weight in kept]
    served = (
        size for size, one in zip(sizes, kept, strict=True) if len(one.shape) > 1 and shape.files.serve(one, dtype)
    )
    return Base(sum(sizes), max(sizes), sum(served))


def served(shape: Shape, plan: Plan) -> int:
    """Of the frozen weights that it has on the disk, those that take no room. They are the first of its specs."""
    lanes = [lane for lane in plan.frozen if lane.traits.weights_tier is Tier.DISK and lane.traits.level < 3]
    numbers = [number for lane in lanes if not lane.traits.frozen_bits for number in lane.numbers]
    own = [(plan.specs[number], shape.tensors[number]) for number in numbers]
    return sum(spec.weight_bytes for spec, weight in own if shape.files.serve(weight, spec.dtype))


def originals(shape: Shape, plan: Plan) -> int:
    """Of the rounded weights, where those cannot stay in their files."""
    rounded = [spec for lane in plan.frozen if lane.traits.frozen_bits for spec in lane.specs]
    return 0 if shape.files.stay else sum(spec.weight_bytes for spec in rounded)
