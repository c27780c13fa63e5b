"""Calls a clip of the user's own making. It may compute anything, so it gets whole tensors on the device."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import paddle

from trainer_plugins.compat.paddle import grads, meshes, tensors
from trainer_plugins.compat.paddle.clips import GradientClip
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.paddle.optimizers import Group
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.gathering import gathered
from trainer_plugins.updates.lane import Lane


class CustomClip:
    def __init__(self, lanes: Sequence[Lane], ranks: Ranks | None, link: Link) -> None:
        self._lanes, self._ranks, self._link = lanes, ranks, link

    def __call__(self, clip: GradientClip, number: int, group: Group, present: Sequence[np.ndarray]) -> None:
        """Replaces the gradients of a group by what the clip returns, with their lane's `factor` applied.

        A parameter that the clip leaves out is taken out of `present`.
        """
        held = {}
        with ExitStack() as stack:
            for lane, active in zip(self._lanes, present, strict=True):
                blocks: dict[int, Tensor] = {}
                for index in np.flatnonzero(active & (lane.settings.group_of == number)):
                    param = lane.settings.params[index]
                    held[id(param)] = lane, active, index, meshes.like(param, self._whole(lane, index, blocks))
                for block in blocks:
                    stack.enter_context(lane.weights.whole(block))
            pairs = [(param, held[id(param)][-1]) for param in group.params if id(param) in held]
            results = {id(param): gradient for param, gradient in clip(pairs)}
        for key, (lane, active, index, _) in held.items():
            if results.get(key) is None:
                active[index] = False
            else:
                self._keep(lane, index, results[key])

    def _whole(self, lane: Lane, index: int, blocks: dict[int, Tensor]) -> Tensor:
        column, place = lane.gradients.column, lane.layout.places[index]
        if column.tensors is not None:
            return column.tensors[index]
        if place.block not in blocks:
            blocks[place.block] = self._whole_block(lane, place.block)
        shape = tensors.own_shape(lane.settings.params[index])
        return tensors.view(blocks[place.block], place.start, place.length, shape)

    def _whole_block(self, lane: Lane, number: int) -> Tensor:
        column, buckets = lane.gradients.column, lane.layout.buckets_of[number]
        if self._ranks and lane.layout.ranks > 1:
            values = paddle.concat([gathered(column, bucket, self._ranks, self._link) for bucket in buckets])
        else:
            values = self._link.to_device(column.view(lane.layout.blocks[number].whole))
        if lane.gradients.scale.factor != 1:  # on a copy: the block may hold other groups' gradients
            values = grads.scaled(values.clone(), lane.gradients.scale.factor)
        return values if column.dtype == lane.gradients.expected.dtype else values.astype(lane.gradients.expected.dtype)

    def _keep(self, lane: Lane, index: int, result: Tensor) -> None:
        column = lane.gradients.column
        if column.tensors is not None and column.tensors[index].is_selected_rows():
            if result is not column.tensors[index]:
                column.tensors[index].copy_(result, False)
            return
        values = meshes.own_part(lane.settings.params[index], result).contiguous()
        if tensors.dtype_name(values.dtype) != column.dtype:
            values = values.astype(column.dtype)
        for span in lane.layout.segments[index]:
            target, source = column.view(span), tensors.view(values, span.offset, span.length)
            if target.data_ptr() != source.data_ptr():
                self._link.copy(target, source)
