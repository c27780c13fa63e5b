"""A parameter that stacks experts sends up only those that its layer indexes, and takes down only their gradient.

Note [Indexed stacks]
`self.weight[e]` is two events: the attribute is read, and the tensor is indexed. At the first, a streamed tensor
usually has to come to the device, since the code may give it to an operator unseen. So we look at the reader's
bytecode. If the value can only be indexed, it stays absent, and its `__getitem__` brings up one expert, as a group of
its own. Any other reader, and any other index, gets the whole stack for the rest of its layer's call.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from trainer_plugins.compat.native import py_layers
from trainer_plugins.compat.paddle import callers, devices, indexing, layers, modes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.converters import rows
from trainer_plugins.groups.expert_source import ExpertSource
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.groups.registry import Groups
from trainer_plugins.hooks import backward
from trainer_plugins.hooks.interception import Effect
from trainer_plugins.runtime import waves
from trainer_plugins.runtime.calls import Calls

_GRADIENTS_AT_ONCE = 3  # of the whole stack, in `paddle.grad`: those of two experts, and their sum


def indexed(found: Iterable[Layer]) -> dict[Layer, list[Tensor]]:
    """The parameters of three axes that the class of their layer indexes."""
    result: dict[Layer, list[Tensor]] = {}
    for layer in found:
        kind: Any = type(layer)
        for name, param in layers.named_parameters(layer):
            is_stack = param.ndim == 3 and param.shape[0] > 1 and not (param.is_dist() or layers.is_compiled(layer))
            if is_stack and name in indexing.indexed_names(kind):
                result.setdefault(layer, []).append(param)
    return result


def on_host(found: Iterable[Layer], groups: Groups) -> dict[Layer, list[Tensor]]:
    """Those of them that can come up an expert at a time."""
    hosted = {layer: list(filter(groups.host_copy, own)) for layer, own in indexed(found).items()}
    if any(hosted.values()) and paddle.in_dynamic_mode():
        py_layers.tested_offset()  # now, and not inside the first pass that needs it
    return {layer: own for layer, own in hosted.items() if own}


class _Stack(NamedTuple):
    names: set[str]  # of the attributes that have it
    experts: dict[tuple[HostCopy, Group, str, int], Group]  # by the stack's copy, group and form, and their number


class Stacks:
    def __init__(self, groups: Groups, calls: Calls) -> None:
        self._groups, self._calls = groups, calls
        self.by_tensor: dict[int, _Stack] = {}  # by `id`
        self._capacity = 0

    def follow(self, stacked: dict[Layer, list[Tensor]]) -> None:
        before = dict(self.by_tensor)
        self.by_tensor.clear()
        self._capacity = devices.capacity() if stacked and devices.kind() != "cpu" else 0
        for layer, own in stacked.items():
            for name, param in layers.named_parameters(layer):
                if any(param is stack for stack in own):
                    stack = self.by_tensor.setdefault(id(param), before.get(id(param)) or _Stack(set(), {}))
                    stack.names.add(name)
                    self._groups.by_tensor[id(param)].is_stack = True

    def can_wait(self, identity: int) -> bool:
        """Whether the code that is reading this stack from its layer can do with an absent tensor."""
        frame = callers.reader()
        name, _ = indexing.partial_reads(frame.f_code).get(frame.f_lasti, (None, None))
        return bool(self._calls.running) and name in self.by_tensor[identity].names

    def item(self, stack: Tensor, index: object) -> Tensor | None:
        """None if it takes the whole stack."""
        whole, copy = self._groups.by_tensor[id(stack)], self._groups.host_copy(stack)
        if whole.is_present or not (copy and self._calls.running and paddle.in_dynamic_mode()):
            return None
        if (item := indexing.item_of(index, stack.shape[0])) is None:
            return None
        whole.keep_changes()
        expert, plan = self._expert(copy, whole, item.number), self._calls.running[-1].plan
        place = plan.place._replace(part=item.number)
        self._calls.experts.fetch(expert, place)
        self._calls.save_as_expert(expert, place, stack)
        (matrix,) = expert.tensors
        if not plan.is_stock:
            expert.expect(matrix, Effect.SHARES)
        if item.keeps_axis:
            assert isinstance(expert.source, ExpertSource)
            expert.source.passes_for_a_copy = True
        # A view by Paddle's own operator has the matrix's version, so a write to it shows.
        values = modes.without_casts(matrix.reshape, matrix.shape[1:])
        if item.keeps_axis:  # a reshape that changes nothing would give the matrix itself
            values = modes.without_casts(values.unsqueeze, 0)
        if not stack.stop_gradient and modes.has_gradients():
            values = self._with_gradient(values, copy, np.array([item.number], np.int64))
        return values[item.rest] if item.rest else values

    def keep_changes(self, stack: Tensor) -> None:
        """Other code is about to get the whole stack."""
        for expert in self.by_tensor[id(stack)].experts.values():
            if expert.is_present:
                expert.keep_changes()

    def _with_gradient(self, values: Tensor, copy: HostCopy, numbers: np.ndarray) -> Tensor:
        is_huge = copy.link.remote and copy.size * _GRADIENTS_AT_ONCE > self._capacity
        is_leaf = (is_huge or waves.is_in_strand()) and rows.can_sink(copy)
        backward.keep_from_grad(copy.tensor, is_cut_off=is_huge and is_leaf)
        return (rows.as_leaf if is_leaf else rows.with_gradient)(values, copy, numbers)

    def _expert(self, copy: HostCopy, whole: Group, number: int) -> Group:
        experts, key = self.by_tensor[id(copy.tensor)].experts, (copy, whole, tensors.form(copy.tensor), number)
        if key not in experts:
            experts[key] = Group(ExpertSource(copy, whole, number))
            experts[key].is_routed = True
        return experts[key]
