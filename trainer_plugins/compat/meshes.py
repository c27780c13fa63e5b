"""Gradients that are distributed tensors."""

import paddle.distributed as dist

from trainer_plugins.compat.tensors import Tensor


def placement_on(gradient: Tensor, axis: str) -> str:
    """ "replicate", "partial" or "shard". A mesh without the axis is a copy for each rank along it."""
    names = gradient.process_mesh.dim_names
    if axis not in names:
        return "replicate"
    placement = gradient.placements[names.index(axis)]
    return "partial" if placement.is_partial() else "shard" if placement.is_shard() else "replicate"


def replicated_on(gradient: Tensor, axis: str) -> Tensor:
    placements = list(gradient.placements)
    placements[gradient.process_mesh.dim_names.index(axis)] = dist.Replicate()
    return dist.reshard(gradient, gradient.process_mesh, placements)


def local(tensor: Tensor) -> Tensor:
    """This rank's values, with no copy."""
    return tensor._local_value() if tensor.is_dist() else tensor
