"""Distributed tensors: how they lie on their mesh, and this rank's part of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle.distributed as dist

from trainer_plugins.compat.paddle.tensors import Tensor, local, own_shape, placed


def placement_on(tensor: Tensor, axis: str) -> str:
    """ "replicate", "partial" or "shard". A dense tensor, or a mesh without the axis, is a copy for each rank."""
    names = tensor.process_mesh.dim_names if tensor.is_dist() else []
    if axis not in names:
        return "replicate"
    placement = tensor.placements[names.index(axis)]
    return "partial" if placement.is_partial() else "shard" if placement.is_shard() else "replicate"


def split_axes(tensor: Tensor) -> tuple[str, ...]:
    """The axes along which the ranks hold different parts."""
    if not tensor.is_dist():
        return ()
    mesh = tensor.process_mesh
    axes = zip(mesh.dim_names, mesh.shape, tensor.placements, strict=True)
    return tuple(name for name, size, placement in axes if size > 1 and placement.is_shard())


def ranks_along(tensor: Tensor, axis: str) -> set[int]:
    """Of the tensor's mesh, those that differ from this one only along `axis`."""
    mesh = tensor.process_mesh
    grid = np.moveaxis(np.reshape(mesh.process_ids, mesh.shape), mesh.dim_names.index(axis), -1)
    return {rank for line in grid.reshape(-1, grid.shape[-1]).tolist() if dist.get_rank() in line for rank in line}


def like(tensor: Tensor, values: Tensor) -> Tensor:
    """This rank's `values` on the mesh of `tensor`, if it has one, with no copy."""
    return placed(values, tensor.process_mesh, tensor.placements) if tensor.is_dist() else values


def replicated_on(gradient: Tensor, values: Tensor, axis: str) -> Tensor:
    """Like `gradient`, where `values` is already the sum along `axis`."""
    placements = list(gradient.placements)
    placements[gradient.process_mesh.dim_names.index(axis)] = dist.Replicate()
    return placed(values, gradient.process_mesh, placements)


def partial_weight(gradient: Tensor, axis: str) -> float:
    """What a rank's values of a Partial gradient count for in their sum."""
    index = gradient.process_mesh.dim_names.index(axis)
    is_mean = gradient.placements[index].reduce_type() == dist.ReduceType.kRedAvg
    return 1 / gradient.process_mesh.shape[index] if is_mean else 1.0


def own_gradient(param: Tensor, gradient: Tensor, axis: str | None) -> Tensor:
    """The gradient of this rank's part of `param`. Its mean along the data-parallel `axis` is the true one."""
    if not gradient.is_dist():
        return gradient
    wanted = _placements(param, gradient)
    if axis is None or placement_on(gradient, axis) != "partial":
        return local(_resharded(gradient, wanted))
    index = gradient.process_mesh.dim_names.index(axis)
    wanted[index] = gradient.placements[index]  # the step will sum it
    return local(_resharded(gradient, wanted)) * (partial_weight(gradient, axis) * gradient.process_mesh.shape[index])


def own_part(param: Tensor, value: Any) -> Any:
    """What belongs to this rank's part of `param`, of a tensor or array with the shape of the whole."""
    if isinstance(value, Tensor) and value.is_dist():
        return local(_resharded(value, _placements(param, value)))
    if not split_axes(param):
        return value
    mesh, parts = param.process_mesh, [0] * param.ndim
    place = np.unravel_index(mesh.process_ids.index(dist.get_rank()), mesh.shape)
    for index, size, placement in zip(place, mesh.shape, param.placements, strict=True):
        if placement.is_shard():
            parts[placement.get_dim()] = parts[placement.get_dim()] * size + int(index)
    return value[tuple(slice(part * n, (part + 1) * n) for part, n in zip(parts, own_shape(param), strict=True))]


def _placements(param: Tensor, value: Tensor) -> list[Any]:
    return list(param.placements) if param.is_dist() else [dist.Replicate()] * value.process_mesh.ndim


def _resharded(value: Tensor, wanted: Sequence[Any]) -> Tensor:
    """By way of Replicate, since the CPU cannot turn Partial into Shard."""
    between = [old if old == new else dist.Replicate() for old, new in zip(value.placements, wanted, strict=True)]
    for placements in (between, list(wanted)):
        if placements != value.placements:
            value = dist.reshard(value, value.process_mesh, placements)
    return value
