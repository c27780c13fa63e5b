"""What the planner has to know of a parameter."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from trainer_plugins.foundation import dtypes

SPARSE = "sparse"  # in place of a gradient's type
MASTER = "master_weight"  # the slot that holds a half-precision parameter in fp32


class SlotSpec(NamedTuple):
    """One tensor of a parameter's optimizer state."""

    name: str
    dtype: str
    width: int  # values for each element of the parameter; 0 for a small tensor, such as a step count

    @property
    def element_bytes(self) -> int:
        return self.width * dtypes.itemsize(self.dtype)


class UpdateSpec(NamedTuple):
    """What the optimizer's update of a parameter allows. Each field is the reason why not, or None."""

    why_whole: str | None = None  # why it cannot run on a part of a tensor, or on several joined
    why_no_kernel: str | None = None  # what no host kernel exists for
    why_exact: str | None = None  # what no kernel for compact state exists for


@dataclass(frozen=True)
class ParamSpec:
    name: str
    shape: tuple[int, ...]  # of this rank's part, where a mesh splits the parameter
    dtype: str
    gradient: str | None = None  # its type, or SPARSE. None says that the optimizer does not update the parameter
    slots: tuple[SlotSpec, ...] = ()
    update: UpdateSpec = UpdateSpec()  # noqa: RUF009
    treatment: tuple[float, ...] = ()  # equal for parameters that the optimizer treats alike, which become neighbours
    layer: int | None = None  # the number of the first layer that uses it, if any does
    scopes: tuple[int, ...] = ()  # the layers with which it may come to the device: see `groups.py`
    tied: bool = False  # whether several layers use it
    viewed: bool = False  # whether other code has a view of it, so that it has to keep its memory
    main_grad: bool = False  # whether its gradient is `param.main_grad`
    may_offload: bool = True
    may_shard: bool = True
    may_round: bool = False  # whether `--offload_frozen_bits` applies to it
    split_axes: tuple[str, ...] = ()  # of a mesh, along which the ranks hold different parts

    @property
    def block(self) -> int:
        """The number of its repeated block, or else of its layer."""
        return self.scopes[0] if self.scopes else self.layer or 0

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def state_bytes(self) -> int:
        return self.size * sum(slot.element_bytes for slot in self.slots)

    @property
    def weight_bytes(self) -> int:
        return self.size * dtypes.itemsize(self.dtype)

    @property
    def training_bytes(self) -> int:
        """Of the weights, the gradient and the state."""
        gradient = 0 if self.gradient in (None, SPARSE) else self.size * dtypes.itemsize(str(self.gradient))
        return self.weight_bytes + gradient + self.state_bytes
